from contextlib import ExitStack

import pytest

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
