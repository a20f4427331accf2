"""Headrace makes way for nominated pods on the same nodes as the real kube-scheduler does."""

import os
from dataclasses import replace

import pytest

from testbed.api import Api
from testbed.rollback import rolled_back
from testbed.sharing import priority_class
from tests.differential import random_nodes, reference, subject
from tests.differential.dice import Dice
from tests.differential.random_containers import RUNTIME_CLASS
from tests.differential.scenarios import key, scenario
from tests.differential.staging import stage

SEEDS = range(*map(int, os.environ.get("HEADRACE_TEST_SEEDS", "0-1").split("-")))
CLASSES = [priority_class(f"p{value}", value) for value in range(3)]
NOMINEES = 25
# kube-scheduler counts only the nominations of its own pods, and would withdraw any that it tried.
GATE = [{"name": "example.com/nominee"}]
# kube-scheduler overlooks a nominee's anti-affinity where nothing else makes it run that filter.
AVOIDS_NOBODY = {
    "requiredDuringSchedulingIgnoredDuringExecution": [
        {"topologyKey": "rack", "labelSelector": {"matchLabels": {"app": "nobody"}}}
    ]
}


def is_comparable(spec):
    """Headrace keeps no volume for a nominee, and an empty spread selector counts none of them."""
    selectors = (rule.get("labelSelector") for rule in spec.get("topologySpreadConstraints", ()))
    return "volumes" not in spec and all(each is None or any(each.values()) for each in selectors)


def with_nominees(seed):
    drawn, dice = scenario(seed), Dice(seed)
    pods = [pod for pod in drawn.probes if is_comparable(pod["spec"])]
    for pod in pods:
        pod["spec"]["priorityClassName"] = dice.choice(CLASSES)["metadata"]["name"]
    nominees, probes = pods[:NOMINEES], pods[NOMINEES:]
    for pod in nominees:
        pod["spec"]["schedulingGates"] = GATE
        pod["status"] = {"nominatedNodeName": dice.choice(random_nodes.NAMES)}
    for pod in probes:
        rules = pod["spec"].setdefault("affinity", {})
        rules.setdefault("podAntiAffinity", AVOIDS_NOBODY)
    return replace(drawn, probes=probes), nominees


def ask_headrace(drawn, nominees, folder):
    theirs = [pod | {"spec": pod["spec"] | {"schedulerName": "another"}} for pod in nominees]
    cluster = [*CLASSES, *drawn.cluster, *theirs]
    return subject.ask_through_manifests(replace(drawn, cluster=cluster), folder)


@pytest.fixture(scope="module")
def api(plane):
    api = Api(plane)
    api.create(RUNTIME_CLASS, *CLASSES)
    return api


@pytest.mark.parametrize("seed", SEEDS)
def test_feasible_nodes_are_those_of_kube_scheduler(plane, api, seed, tmp_path):
    drawn, nominees = with_nominees(seed)
    with rolled_back(plane):
        stage(api, drawn.cluster)
        api.create(*nominees)
        expected = reference.ask_kube_scheduler(plane, api, drawn, nominees)
    ours, unaware = (ask_headrace(drawn, each, tmp_path) for each in (nominees, []))

    def differing(opinions):
        return {
            pod: (opinions[pod].feasible, expected[pod])
            for pod in map(key, drawn.probes)
            if opinions[pod].feasible != expected[pod].feasible
        }

    assert differing(ours) == {}
    assert len(differing(unaware)) > len(drawn.probes) / 10
