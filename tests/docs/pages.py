"""The manual's pages, taken apart. Each is named by its path from the top of the repository."""

import re
from datetime import datetime
from pathlib import Path

from headrace.clock import to_ms

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md")),
]
# The manual's times are those of a demo that was played then.
DEMO_END_MS = to_ms(datetime.fromisoformat("2026-01-15T19:00:00Z"))
WALK_THROUGHS = ["docs/tutorial.md", "docs/researchers.md", "docs/runbook.md"]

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


def steps(language, text):
    """Each command of a block, with the lines of output that are shown below it."""
    if language == "sh":
        return [(line.strip(), []) for line in text.replace("\\\n", " ").splitlines()]
    parts = re.split(r"^\$ ", text, flags=re.M)[1:] if text.startswith("$ ") else []
    return [(typed, shown) for typed, *shown in map(str.splitlines, parts)]


def not_printed(shown, printed):
    """A page may leave lines out, and may pad and wrap them otherwise."""
    words = " ".join(printed.split())
    return [line for line in shown if " ".join(line.split()) not in words]
