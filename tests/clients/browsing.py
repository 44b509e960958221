"""A headless Chromium for the dashboard's tests.

CHROMIUM names the browser, if it isn't `chromium` on the PATH.
"""

import shutil
import sys
from contextlib import contextmanager
from os import environ

from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# Only ever a bound on a wait, generous enough for a busy machine.
PATIENCE_MS = 90_000


@contextmanager
def dashboard(url):
    """A page, which must raise no error and ask nothing of any address but `url`."""
    chromium = shutil.which(environ.get("CHROMIUM", "chromium")) or sys.exit(
        "install chromium, or set CHROMIUM"
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE, timeout=PATIENCE_MS)
        page = browser.new_page(has_touch=True, locale="en-US", timezone_id="UTC")
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert not faults, faults
        assert all(request.startswith(url) for request in requests), requests


def card(page, title):
    return page.get_by_role("region", name=title)


def listed(page):
    return card(page, " sessions, ").locator("td.who a")
