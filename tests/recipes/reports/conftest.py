from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from support.pages import launch_chromium


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other modules' tests can't share.
def browser():
    with sync_playwright() as playwright:
        chromium = launch_chromium(playwright)
        if chromium is None:
            pytest.skip("needs Chromium on the PATH")
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Opens a file. The test fails if the page's script fails, breaks the page's policy, or requests anything."""
    problems = []
    pages = []

    def opened(path, is_watched=True, **options):
        url = Path(path).resolve().as_uri()
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(20_000)
        if is_watched:
            page.on("pageerror", problems.append)
            page.on("console", lambda message: problems.append(message.text))
            page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == url or problems.append(request.url))
        page.goto(url)
        return page

    yield opened
    for page in pages:
        page.close()
    assert problems == []
