"""The links, files and modules that the manual names exist."""

import re
from functools import cache
from importlib.util import find_spec

import pytest

from tests.docs.pages import PAGES, ROOT, prose, spans

SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".md")

pytestmark = pytest.mark.parametrize("page", PAGES)


@cache
def tops():
    return [each for each in ROOT.iterdir() if each.name == ".ci" or each.name[0] != "."]


@cache
def all_paths():
    paths = (path for top in tops() for path in (top, *top.rglob("*")))
    return [f"/{path.relative_to(ROOT)}" for path in paths]


def anchors(file):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        file = (ROOT / page).parent / name if name else ROOT / page
        return file.exists() and (not anchor or anchor in anchors(file))

    links = re.findall(r'(?:\]\(|\bsrc(?:set)?=")(?!\w+:)([^\s)"]+)', prose(page))

    assert [link for link in links if not resolves(link)] == []


def test_paths_from_the_top_exist(page):
    folders = "|".join(re.escape(each.name) for each in tops() if each.is_dir())
    paths = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./*-]*", "\n".join(spans(page)))

    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_folders_and_sources_that_are_named_by_themselves_exist_somewhere(page):
    names = [
        f"/{span.rstrip('/')}"
        for span in spans(page)
        if re.fullmatch(r"\w[\w./-]*", span) and span.endswith(("/", *SOURCE_SUFFIXES))
    ]

    assert [name for name in names if not any(p.endswith(name) for p in all_paths())] == []


def test_modules_exist(page):
    modules = re.findall(r"python -m ([\w.]+)", "\n".join(spans(page)))

    assert [name for name in modules if not find_spec(name)] == []
