import pytest

from testbed.chart import render
from tests.deploy.modes import MODES


@pytest.fixture(scope="module", params=MODES)
def rendered(request):
    """The chart's objects, in each mode."""
    return render(MODES[request.param])
