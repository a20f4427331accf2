"""Headless Chromium, for the dashboard's tests. `python -m testbed.browser` installs it ahead."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

VARIABLE = "HEADRACE_TEST_CHROMIUM"
NAMES = ("chromium", "chromium-browser", "google-chrome")
# Playwright turns off most of the browser's own traffic, and these the rest.
FLAGS = ("--disable-gpu", "--disable-quic", "--no-pings")
APT = ("apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300")


def chromium(*, may_sudo: bool = False) -> str:
    """Playwright's own download is not used, since it comes from no package registry."""
    if not _found() and not os.environ.get(VARIABLE) and shutil.which(APT[0]):
        if os.geteuid() == 0:
            _install()
        elif may_sudo and shutil.which("sudo"):
            _install("sudo", "--non-interactive")
    if path := _found():
        return path
    raise RuntimeError(
        "the dashboard's tests need Chromium. Install it (`sudo apt-get install chromium`), or "
        f"set {VARIABLE} to its path."
    )


@contextmanager
def headless_browser() -> Iterator[Browser]:
    path = chromium()
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser


def _found() -> str | None:
    names = [chosen] if (chosen := os.environ.get(VARIABLE)) else NAMES
    return next(filter(None, map(shutil.which, names)), None)


def _install(*prefix: str) -> None:
    packages = ("chromium", "fonts-liberation")
    for action in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
        # A failure is reported by the browser's absence, below apt's own complaint.
        command = [*prefix, "env", "DEBIAN_FRONTEND=noninteractive", *APT, *action]
        subprocess.run(command, check=False, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    print(chromium(may_sudo=True))
