"""Uses the dashboard in headless Chromium. tests/it/dashboard.rs runs it: browser.py EVENTS

CHROMIUM names the browser, if it isn't `chromium` on the PATH.
"""

import json
import re
import shutil
import sys
from os import environ
from urllib.request import Request, urlopen

from playwright.sync_api import expect, sync_playwright

ODD_ID = environ["ODD_ID"]
LIVE = ["hoarder", ODD_ID, "..", "hoarder/helper", "veteran"]
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# Only ever a bound on a wait, generous enough for a busy machine.
PATIENCE_MS = 90_000


def send(events):
    headers = {"Authorization": f"Bearer {environ['INGEST_TOKEN']}"}
    urlopen(Request(f"{environ['WRITER']}/v1/events", events.encode(), headers)).close()


def card(page, title):
    return page.get_by_role("region", name=title)


def listed(page):
    return card(page, "worst first").locator("td.who a")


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
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.closest('td.who') !== null"):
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
        page.get_by_role("link", name="Fleet").click()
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
        page.locator("#filters").get_by_label(name).fill(value)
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
    send(json.dumps({"type": "llm_call", "agent_id": "newcomer", "model": "o3", "input_tokens": 199_000}))
    expect(listed(page).first).to_have_text("newcomer")
    expect(chosen).to_be_focused()


def it_fits_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    listed(page).get_by_text(ODD_ID).click()
    expect(card(page, "Tokens")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


with sync_playwright() as playwright:
    chromium = shutil.which(environ.get("CHROMIUM", "chromium")) or sys.exit(
        "install chromium, or set CHROMIUM"
    )
    page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE, timeout=PATIENCE_MS).new_page()
    page.set_default_timeout(PATIENCE_MS)
    expect.set_options(timeout=PATIENCE_MS)
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: requests.append(request.url))

    the_token_is_asked_for(page)
    a_new_user_is_told_what_to_send_and_sees_it_arrive(page)
    the_keyboard_leads_to_the_worst_agent_and_its_advice(page)
    an_agents_page_is_linkable_and_shows_a_recovery(page)
    ids_stay_text(page)
    filters_narrow_the_list_and_are_in_the_address(page)
    focus_stays_on_an_agent_whose_row_moves(page)
    it_fits_a_phone_in_the_dark(page)

    assert not faults, faults
    assert all(url.startswith(environ["READER"]) for url in requests), requests
