"""A page in a real browser, which fails the test if it logs an error or asks for anything from elsewhere."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def page_at(address, width=1200):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    faults = []

    def only_own(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.route("**/*", only_own)
        page.goto(address)
        yield page
        assert page.evaluate("window.broken") is None
    assert not faults
