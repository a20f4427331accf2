import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from testbed.browser import headless_browser
from tests.web.browsing import DEADLINE_MS, Faults, is_loaded
from tests.web.dashboard import dashboard
from tests.web.story import story


@pytest.fixture(scope="module")
def told():
    return story()


@pytest.fixture(scope="module")
def shown(told, tmp_path_factory):
    """The story's dashboard, for tests that add nothing to its log."""
    with dashboard(tmp_path_factory.mktemp("web") / "log.db", told.sim.log) as served:
        yield served.indexed()


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        yield lambda messages=(), address=tmp_path / "log.db", **options: stack.enter_context(
            dashboard(address, messages, **options)
        )


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=DEADLINE_MS)
    with headless_browser() as started:
        yield started


@pytest.fixture
def faults():
    """They are judged after the pages have closed, since one may come late."""
    faults = Faults()
    yield faults
    matched = {each: [f for f in faults.found if re.search(each, f)] for each in faults.expected}
    assert set(faults.found).difference(*matched.values()) == set()
    assert all(matched.values())


@pytest.fixture
def visit(browser, faults, serve):
    """It takes `serve`, so that pages close before their servers stop."""

    def open_page(served, query="", script="", **options):
        page = browser.new_page(**{"viewport": {"width": 1400, "height": 900}} | options)
        page.set_default_timeout(DEADLINE_MS)
        page.add_init_script(script)
        faults.watch(page, served.url)
        page.goto(served.url + query)
        is_loaded(page)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
