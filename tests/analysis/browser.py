"""Opens a report in the system's Chromium, which can reach no other host."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}
CHROMIUM = shutil.which("chromium")


@contextlib.contextmanager
def chromium():
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser
        browser.close()


def opened(browser, path, size):
    """The page once its charts are drawn. Its `errors` are what it has written to the console."""
    page = browser.new_page(viewport=size)
    page.errors = []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page
