"""Uses the dashboard in headless Chromium. tests/it/third_party/dashboard.rs runs it: browser.py EVENTS"""

import json
import re
import sys
from datetime import UTC, datetime
from os import environ
from urllib.request import Request, urlopen

from browsing import card, dashboard, listed
from playwright.sync_api import expect

ODD_ID = environ["ODD_ID"]
HOME = environ["READER"] + "/#/"
LIVE = ["hoarder", ODD_ID, "..", "hoarder/helper", "veteran"]
LONG_AGO = int(datetime(2025, 3, 1, 9, tzinfo=UTC).timestamp())


def send(events):
    headers = {"Authorization": f"Bearer {environ['INGEST_TOKEN']}"}
    urlopen(Request(f"{environ['WRITER']}/v1/events", events.encode(), headers)).close()


def send_all(events):
    send(json.dumps(list(events)))


def call(agent, tokens=1000, **fields):
    return {"type": "llm_call", "agent_id": agent, "model": "gpt-4o", "input_tokens": tokens, **fields}


def the_token_is_asked_for(page):
    page.goto(environ["READER"])
    page.get_by_label("read token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong.")
    page.get_by_label("read token").fill(environ["READ_TOKEN"])
    page.keyboard.press("Enter")


def a_new_user_is_told_what_to_send_and_sees_it_arrive(page):
    expect(card(page, "No agent has reported yet")).to_contain_text(f"curl {environ['READER']}/v1/events")
    expect(page.locator("#service")).to_contain_text("0 dead letters")
    send(sys.argv[1])
    expect(listed(page)).to_have_text(LIVE)
    expect(page.locator(".tile.critical")).to_have_text("1Critical")
    expect(page.locator(".chart rect.critical").last).to_be_visible()
    expect(card(page, "Recent triggers")).to_contain_text("Compact context")


def the_keyboard_leads_to_the_worst_agent_and_its_advice(page):
    page.keyboard.press("/")
    expect(page.get_by_label("Search")).to_be_focused()
    for _ in range(50):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.closest('.agents') !== null"):
            break
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("hoarder")
    expect(card(page, "Advice")).to_contain_text(
        re.compile(r"critical Compact context.*Chunks to drop: logs-\d")
    )
    expect(card(page, "Tokens")).to_contain_text("Onset 80KDanger zone 105KWindow 128K")
    expect(card(page, "Tokens").locator("path.trigger").first).to_be_visible()
    expect(card(page, "Score").locator("circle.critical").last).to_be_visible()
    expect(card(page, "What fills the context")).to_contain_text("fetch_logs144K")
    expect(card(page, "Patterns")).to_contain_text("Not measured: send chunks with a source and a version")
    expect(card(page, "Cost")).to_contain_text(re.compile(r"This session\$0\.\d\d"))
    expect(card(page, "Tokens").locator("path.kind.tool_result")).to_be_visible()
    expect(card(page, "Sub-agents").get_by_role("link")).to_have_text(["hoarder/helper"])


def an_agents_page_is_linkable_and_shows_a_recovery(page):
    page.reload()
    expect(page.locator(".verdict")).to_contain_text("critical")
    event = {"type": "compacted", "agent_id": "hoarder", "session_id": "s1", "timestamp": 1_772_355_700}
    send(json.dumps({**event, "tokens_after": 500}))
    expect(page.locator(".verdict")).to_contain_text("healthy")
    expect(card(page, "Tokens").locator("path.compaction")).to_have_count(1)
    expect(card(page, "Advice")).to_contain_text("Nothing to do")


def ids_stay_text(page):
    for agent in [ODD_ID, "..", "hoarder/helper"]:
        page.get_by_role("link", name="← Fleet").click()
        listed(page).get_by_text(agent, exact=True).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(agent)
        expect(page.locator("main img")).to_have_count(0)
    page.goto(f"{environ['READER']}/#/agent?id=nobody")
    expect(page.get_by_role("alert")).to_contain_text('there is no report for agent "nobody"')


def filters_narrow_the_list_and_are_in_the_address(page):
    for name, value, found in [
        ("Search", "HELP", ["hoarder/helper"]),
        ("Model", "o3", ["..", "hoarder/helper"]),
        ("Name", ODD_ID, [ODD_ID]),
        ("Label", "version=2", ["hoarder"]),
    ]:
        page.get_by_role("link", name="rotwatch").click()
        expect(listed(page)).to_have_count(5)
        page.locator("#filters").get_by_label(name).first.fill(value)
        expect(listed(page)).to_have_text(found)
    page.reload()
    expect(listed(page)).to_have_text(["hoarder"])
    page.get_by_role("link", name="rotwatch").click()
    expect(listed(page)).to_have_count(5)
    page.locator(".tile.warning").click()
    expect(listed(page)).to_have_text([ODD_ID])


def focus_stays_on_an_agent_whose_row_moves(page):
    page.get_by_role("link", name="rotwatch").click()
    chosen = listed(page).get_by_text("hoarder/helper")
    chosen.focus()
    send_all([call("newcomer", 199_000, model="o3")])
    expect(listed(page).first).to_have_text("newcomer")
    expect(chosen).to_be_focused()


def a_row_stays_under_the_pointer(page):
    row = card(page, "worst first").locator("tbody tr", has_text="veteran")
    row.get_by_role("link").hover()
    send_all([call("veteran", 127_000, session_id="new", labels={"team": "old hands"})])
    expect(row).to_contain_text(re.compile("veteran.*critical"))
    expect(card(page, "Groups")).to_contain_text("old hands")
    page.mouse.down()
    page.mouse.up()
    expect(page.get_by_role("heading", level=1)).to_have_text("veteran")
    page.mouse.move(0, 0)


def a_label_is_understood_or_explained(page):
    page.goto(HOME)
    label = page.locator("#filters").get_by_label("Label", exact=True)
    label.fill("team=search ")
    expect(listed(page)).to_have_count(2)
    label.fill("search")
    page.locator("#filters").get_by_label("Model").fill("o3 ")
    expect(listed(page)).to_have_text(["newcomer", "..", "hoarder/helper"])
    page.get_by_role("status").get_by_role("link", name="team=search").click()
    expect(listed(page)).to_have_text([".."])
    label.fill("team=nobody")
    expect(card(page, "No session matches")).to_be_visible()
    expect(page.locator(".tiles")).to_be_hidden()


def groups_are_ranked_and_lead_to_their_sessions(page):
    def payments(number):
        labels = {"team": "payments", "project": "ledger" if number else "cards"}
        return call(f"clerk-{number:02}", labels=labels, cost_usd=1 + number)

    send_all(map(payments, range(60)))
    page.goto(HOME)
    groups = card(page, "Groups")
    groups.get_by_role("link", name="Cost").click()
    expect(groups.locator("tbody tr").first).to_contain_text(re.compile(r"payments60 sessions.*\$1,830\.00"))
    groups.get_by_role("link", name="payments").click()
    expect(groups.locator("td.who a")).to_have_text(["ledger", "cards"])
    groups.get_by_role("link", name="ledger").click()
    expect(page.locator(".tile.healthy")).to_have_text("59Healthy")
    page.get_by_role("navigation", name="Order by").get_by_role("link", name="Cost").click()
    expect(listed(page).first).to_have_text("clerk-59")


def the_way_back_keeps_the_filters_and_the_place(page):
    address = page.url
    assert address.count("label=") == 2, address
    for go_back in [page.get_by_role("link", name="← Fleet").click, page.go_back]:
        chosen = listed(page).get_by_text("clerk-20")
        chosen.scroll_into_view_if_needed()
        place = page.evaluate("scrollY")
        assert place > 500
        chosen.click()
        expect(card(page, "Advice")).to_be_visible()
        go_back()
        expect(page).to_have_url(address)
        expect(chosen).to_be_in_viewport()
        assert page.evaluate("scrollY") == place
    page.reload()
    expect(page.locator("[name=label]").nth(1)).to_have_value("project=ledger")
    page.get_by_role("link", name="Next page").click()
    expect(listed(page)).to_have_count(9)
    page.mouse.move(0, 0)


def sessions_come_latest_first_with_their_own_sub_agents(page):
    def run(number):
        at = LONG_AGO + 100 * number
        lead = {"agent_id": "lead", "session_id": f"run-{number}"}
        aide = {"agent_id": "aide", "session_id": f"errand-{number}", "parent_agent_id": "lead"}
        ends = [{"type": "session_ended", "timestamp": at + 9, **who} for who in [aide, lead] if number < 11]
        return [{**call("", timestamp=at), **lead}, {**call("", timestamp=at + 1), **aide}, *ends]

    send_all(event for number in range(12) for event in run(number))
    page.goto(f"{HOME}agent?id=lead")
    sessions, aides = card(page, "Sessions"), card(page, "Sub-agents")
    expect(sessions.locator("td.who a")).to_have_text([f"run-{number}" for number in range(11, 1, -1)])
    expect(aides.locator("td.seen")).to_contain_text(["live"])
    sessions.get_by_role("link", name="Next page").click()
    sessions.get_by_role("link", name="run-1", exact=True).click()
    expect(page.locator(".facts")).to_contain_text("session run-1policy")
    aides.get_by_role("link").click()
    expect(page.locator(".facts")).to_contain_text("session errand-1policy")
    page.locator(".facts").get_by_role("link", name="lead").click()
    expect(page.locator(".facts")).to_contain_text("session run-1policy")
    page.mouse.move(0, 0)


def a_past_run_has_its_dates_and_its_work_fills_the_chart(page):
    sizes = [20_000, 60_000, 100_000, 126_000, 9000, 9500, 9900, 10_000]
    times = [LONG_AGO + 10 * step + 50_000 * (step > 3) for step in range(len(sizes))]
    labels = {"read_from": "transcript", "project": "shop"}
    send_all(call("past", size, timestamp=at, labels=labels) for size, at in zip(sizes, times, strict=True))
    page.goto(f"{HOME}?state=ended&label=project=shop")
    expect(page.locator(".tile.healthy")).to_have_text("1Healthy")
    expect(page.locator(".agents tbody tr")).to_have_text(re.compile("pastshop.*Mar 1, 2025, 22:54ended"))
    listed(page).click()
    expect(card(page, "Recent triggers").locator("time").first).to_have_text("Mar 1, 2025, 09:00")
    dots = card(page, "Score").locator("circle")
    expect(dots).to_have_count(len(sizes))
    first, before_the_night, last = (dots.nth(at).bounding_box()["x"] for at in [0, 3, -1])
    assert before_the_night - first > (last - first) / 6
    expect(card(page, "Tokens")).to_contain_text("Pause, cut short")


def a_mark_gives_its_reason_and_time_to_the_keyboard_and_to_a_tap(page):
    tip, marks = page.locator("#tip"), card(page, "Tokens").locator(".mark[tabindex='0']")
    marks.first.focus()
    page.keyboard.press("ArrowLeft")
    expect(tip).to_contain_text("9,900 tokens sent")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Tab")
    expect(tip).to_contain_text(re.compile(r"Mar 1, 2025, 09:00:\d\d\s.*ompact.*tokens"))
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()
    marks.filter(has=page.locator("path.compaction")).tap()
    expect(tip).to_contain_text("tokens freed")


def the_limit_and_the_risks_are_shown_for_what_they_are(page):
    tool = {"type": "tool_call", "agent_id": "looper", "tool": "test", "arguments": "{}", "result": "failed"}
    reserving = call("reserver", 50_000, max_output_tokens=28_000, agent_name="odd")
    send_all([reserving, *[tool] * 6, call("looper", model="our-own", agent_name="odd")])
    page.goto(f"{HOME}?agent_name=odd")
    expect(page.locator("td.size")).to_have_text([re.compile(r"\(a guess\)$"), "50K of 100K"])
    expect(page.locator(".agents td.cost").first).to_have_text("unknown")
    listed(page).first.click()
    expect(card(page, "Patterns")).to_contain_text(
        re.compile(r"Highest risk: (\w+), (\d+%).*\1\2", re.IGNORECASE)
    )


def it_fits_a_phone_in_the_dark(page):
    page.goto(HOME)
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    expect(page.locator("td.seen time").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    listed(page).get_by_text(ODD_ID).click()
    expect(card(page, "Tokens")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


with dashboard(environ["READER"]) as page:
    the_token_is_asked_for(page)
    a_new_user_is_told_what_to_send_and_sees_it_arrive(page)
    the_keyboard_leads_to_the_worst_agent_and_its_advice(page)
    an_agents_page_is_linkable_and_shows_a_recovery(page)
    ids_stay_text(page)
    filters_narrow_the_list_and_are_in_the_address(page)
    focus_stays_on_an_agent_whose_row_moves(page)
    a_row_stays_under_the_pointer(page)
    a_label_is_understood_or_explained(page)
    groups_are_ranked_and_lead_to_their_sessions(page)
    the_way_back_keeps_the_filters_and_the_place(page)
    sessions_come_latest_first_with_their_own_sub_agents(page)
    a_past_run_has_its_dates_and_its_work_fills_the_chart(page)
    a_mark_gives_its_reason_and_time_to_the_keyboard_and_to_a_tap(page)
    the_limit_and_the_risks_are_shown_for_what_they_are(page)
    it_fits_a_phone_in_the_dark(page)
