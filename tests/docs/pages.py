"""The manual's pages, taken apart. Each is named by its path from the top of the repository."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md")),
]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


def blocks(page):
    """Each fenced block's language and text."""
    return _BLOCK.findall((ROOT / page).read_text())


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def shell_lines(page):
    text = "".join(text for language, text in blocks(page) if language == "sh")
    return [line.strip() for line in text.replace("\\\n", " ").splitlines()]


def spans(page):
    """All that is set as code in the prose, and then the shell lines."""
    inline = re.findall(r"`([^`]+)`", prose(page))
    return [each.replace("\n", " ") for each in inline] + shell_lines(page)
