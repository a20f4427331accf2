"""What Headrace makes of each probe, read from the API server or from the manifests."""

import json
from dataclasses import dataclass

from headrace.core.engine.placement.search import NodeSearch
from headrace.manifests.cluster import read_cluster
from headrace.simulation.cluster import Simulation
from headrace_schemas.decisions import Verdict
from headrace_schemas.events import Policy
from tests.core.placement.cluster import feasible_nodes_of
from tests.differential.random_containers import RUNTIME_CLASS
from tests.differential.scenarios import SCHEDULER, key
from tests.differential.staging import BUILT_IN


@dataclass(frozen=True)
class Opinion:
    feasible: list[str]
    verdict: Verdict | None


def ask_through_api(api, scenario):
    readings = [source.read(item) for source in BUILT_IN for item in api.list(source.api_kind)]
    problems = [reading.problem for reading in readings if reading.problem]
    assert not problems, f"seed {scenario.seed}"
    return _ask([reading.object for reading in readings], scenario)


def ask_through_manifests(scenario, folder):
    items = [RUNTIME_CLASS, *scenario.cluster, *scenario.probes]
    file = folder / "cluster.json"
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    manifests = read_cluster([str(file)], now_ms=0)
    assert not manifests.problems, f"seed {scenario.seed}"
    return _ask(manifests.objects, scenario)


def _ask(objects, scenario):
    simulation = Simulation(Policy(scheduler_names=(SCHEDULER,)))
    simulation.create(objects)
    opinions = {}
    for pod in map(key, scenario.probes):
        search = NodeSearch(simulation.state, simulation.state.pods[pod])
        opinions[pod] = Opinion(feasible_nodes_of(search), search.verdict())
    return opinions
