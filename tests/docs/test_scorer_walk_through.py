"""The scorer and the filter that docs/contributing.md adds do what that page says."""

import re
from pathlib import Path

import pytest

from headrace.core.engine.placement import search
from headrace.core.message_texts import wording
from headrace.history.explain.explanation import explain
from headrace.log.cursor import no_progress
from headrace.log.opening import open_log
from testbed.manifests import node, pod
from tests.core.placement.cluster import Cluster
from tests.history.stored import store

PAGE = (Path(__file__).parents[2] / "docs/contributing.md").read_text()
SECTION = PAGE.partition("## Adding a scorer or a filter")[2].partition("\n## ")[0]
FUNCTION, SCORER, FILTER = re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL)


@pytest.fixture
def add():
    """Puts an entry of the page into one of the lists, as an edit of `search.py` would."""
    names, lists = dict(vars(search)), (search.FILTERS[:], search.SCORERS[:])
    exec(FUNCTION, names)

    def insert(entries, position, entry):
        entries.insert(position, eval(entry, names))

    yield insert
    search.FILTERS[:], search.SCORERS[:] = lists


def busy_cluster(**pods_on):
    running = [pod(f"{at}-{n}", nodeName=at) for at, count in pods_on.items() for n in range(count)]
    return Cluster(*(node(name, gpus=8) for name in pods_on), *running)


async def test_the_scorer_chooses_the_node_and_explain_says_why(add, tmp_path):
    assert busy_cluster(n1=3, n2=1).place(pod("new")) == ["n1"]
    add(search.SCORERS, search.SCORERS.index(search.VALUE), SCORER)
    cluster = busy_cluster(n1=3, n2=1)

    assert cluster.place(pod("new")) == ["n2"]

    await store(tmp_path / "log.db", cluster.simulation.log)
    async with open_log(tmp_path / "log.db") as log:
        found = (await explain(log, "default/new", None, no_progress)).placement
    assert found.decided_by == "fewest_pods"
    assert f"\n{found.message}.\n" in SECTION


def test_the_filter_keeps_a_pod_pending_and_gives_the_reason(add):
    add(search.FILTERS, len(search.FILTERS), FILTER)

    verdict = busy_cluster(n1=4, n2=4).verdict(pod("new"))

    assert f"\n{wording(verdict)}\n" in SECTION
