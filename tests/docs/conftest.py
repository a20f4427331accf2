import shutil

import pytest

from headrace.cli.commands.demo import demo
from tests.cli import conftest as cli
from tests.cli.conftest import _own_folder_and_settings, headrace  # noqa: F401 (fixtures)
from tests.docs.pages import DEMO_END_MS
from tests.history.stored import space_snapshots


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """The demo's log, with snapshots close enough together for `trim` to have work."""
    log = tmp_path_factory.mktemp("demo") / "headrace-demo.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.cli.commands.demo.now_ms", lambda: DEMO_END_MS)
        space_snapshots(patch, 20_000)
        demo(str(log))
    return log


@pytest.fixture
def reader(headrace, played):  # noqa: F811
    """As `headrace`, but the demo takes seconds, so it is played once for all pages."""

    def run(*arguments):
        match arguments:
            case ["demo"] | ["demo", "--log", _]:
                copy = shutil.copy(played, arguments[2] if arguments[1:] else played.name)
                return cli.Result(0, copy, "")
        return headrace(*arguments)

    return run
