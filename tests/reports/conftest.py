"""A real browser for the tests of the pages."""

import shutil
from pathlib import Path

import pytest

from tests.support.reference import require


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="package")
def context_for(browser):
    """Gives the one browser context of each kind of screen. A new one for every page would double a page's cost."""
    contexts = {}

    def context(options):
        key = repr(options)
        if key not in contexts:
            contexts[key] = browser.new_context(**options)
        return contexts[key]

    return context


@pytest.fixture
def show(context_for):
    """Opens HTML from a file. The test fails on any console message, script error or further request."""
    events, pages = [], []

    def open_page(html, **options):
        file = Path(f"page{len(pages)}.html").resolve()
        file.write_text(html, encoding="utf-8")
        page = context_for(options).new_page()
        pages.append(page)
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.evaluate("localStorage.clear()")  # the chosen theme must not reach the next test
        page.close()
    assert events == []
