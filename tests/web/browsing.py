"""What the tests of the page have in common."""

import re
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect

DEADLINE_MS = 60_000


class Faults:
    """What went wrong in the browser, and patterns for what a test causes on purpose."""

    def __init__(self):
        self.found, self.expected = [], []

    def watch(self, page, url):
        def on_console(said):
            if said.type == "error":
                self.found.append(f"{said.text}: {said.location['url']}")

        page.on("console", on_console)
        page.on("pageerror", lambda error: self.found.append(error.stack))
        page.on("request", lambda call: call.url.startswith(url) or self.found.append(call.url))


def is_loaded(page):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def enter(page, key, text):
    page.keyboard.press(key)
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(f"{text}\n")
    page.evaluate("document.activeElement.blur()")


def address(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def shows_offset(page, offset):
    expect(page.locator("#slider")).to_have_attribute("aria-valuetext", re.compile(rf" {offset},"))
