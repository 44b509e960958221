"""Watches the dashboard while its servers fail. tests/it/third_party/dashboard.rs runs it: browser_faults.py URL"""

import json
import re
import sys
from urllib.request import urlopen

from browsing import dashboard, listed
from playwright.sync_api import expect

URL = sys.argv[1]


def cause(fault):
    """Has the test that runs this script do it, and waits until it has."""
    print(fault, flush=True)
    input()


def send(agents, team):
    call = {"type": "llm_call", "model": "o3", "input_tokens": 1000, "labels": {"team": team}}
    events = [{**call, "agent_id": agent} for agent in agents]
    urlopen(f"{URL}/v1/events", json.dumps(events).encode()).close()


def lag_and_dead_letters_are_in_the_header(page):
    header = page.locator("#service")
    cause("refuse inserts")
    cause("produce a bad record")
    send(["late"], "payments")
    expect(header).to_contain_text(re.compile(r"lag [1-9]"))
    expect(header.locator(".worrying")).to_have_text("1 dead letter")
    expect(listed(page)).to_have_count(40)
    cause("accept inserts")
    expect(listed(page)).to_have_count(41)
    expect(header).to_contain_text("lag 0")


def a_failure_is_in_view_and_passes(page, fault, words, remedy):
    notice, label = page.get_by_role("alert"), page.get_by_label("Label", exact=True)
    label.fill("team=search")
    expect(listed(page)).to_have_count(40)
    listed(page).last.scroll_into_view_if_needed()
    cause(fault)
    expect(notice).to_contain_text(re.compile(f"{words}.*What is shown is from", re.DOTALL))
    expect(notice).to_be_in_viewport()
    expect(listed(page).last).to_be_in_viewport()
    label.fill("team=payments")
    expect(listed(page)).to_have_count(0)
    cause(remedy)
    expect(listed(page)).to_have_text(["late"])
    expect(notice).to_be_hidden()


with dashboard(URL) as page:
    send([f"worker-{number}" for number in range(40)], "search")
    page.goto(URL)
    expect(listed(page)).to_have_count(40)
    lag_and_dead_letters_are_in_the_header(page)
    a_failure_is_in_view_and_passes(
        page, "cut off ClickHouse", "read from ClickHouse", "reconnect ClickHouse"
    )
    a_failure_is_in_view_and_passes(page, "freeze the daemon", "slow to answer", "thaw the daemon")
