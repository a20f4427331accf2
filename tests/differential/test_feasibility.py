"""Headrace and the real kube-scheduler find the same feasible nodes for every pod.

HEADRACE_TEST_SEEDS chooses the clusters: `100-300` runs two hundred, and `7-8` repeats seed 7.
The checks that every constraint had a say need about as many seeds as the default.
"""

import os
from dataclasses import dataclass
from typing import get_args

import pytest
import yaml

from headrace_schemas.decisions import Constraint
from testbed.api import Api
from testbed.manifests import GPU, Json
from testbed.rollback import rolled_back
from tests.differential import random_nodes, reference, subject
from tests.differential.random_containers import RUNTIME_CLASS
from tests.differential.scenarios import key, scenario
from tests.differential.staging import stage

SEEDS = range(*map(int, os.environ.get("HEADRACE_TEST_SEEDS", "0-5").split("-")))
MAX_SHOWN = 3
RESOURCES = ("cpu", "memory", "ephemeral-storage", random_nodes.NIC, random_nodes.HUGE_PAGES)
KUBE_SCHEDULER_COMPLAINTS = (
    *(f"Insufficient {resource}" for resource in (*RESOURCES, GPU)),
    "Too many pods",
    "were unschedulable",
    "untolerated taint",
    "didn't match Pod's node affinity/selector",
    "didn't have free ports",
    "didn't match pod affinity rules",
    "didn't match pod anti-affinity rules",
    "didn't satisfy existing pods anti-affinity rules",
    "didn't match pod topology spread constraints",
    "(missing required label)",
    "didn't match PersistentVolume's node affinity",
    "no available volume zone",
    "didn't find available persistent volumes to bind",
    "did not have enough free storage",
    "exceed max volume count",
    "had no available disk",
    "ReadWriteOncePod",
    "unbound immediate PersistentVolumeClaims",
    "scheduling gates",
)


@dataclass(frozen=True)
class Probe:
    seed: int
    manifest: Json
    expected: reference.Opinion
    through_api: subject.Opinion
    through_manifests: subject.Opinion


@pytest.fixture(scope="module")
def probes(plane, tmp_path_factory):
    api = Api(plane)
    api.create(RUNTIME_CLASS)
    return [
        probe
        for seed in SEEDS
        for probe in run(plane, api, seed, tmp_path_factory.mktemp(f"seed-{seed}-"))
    ]


def run(plane, api, seed, folder):
    drawn = scenario(seed)
    with rolled_back(plane):
        stage(api, drawn.cluster)
        opinions = (
            reference.ask_kube_scheduler(plane, api, drawn),
            subject.ask_through_api(api, drawn),
            subject.ask_through_manifests(drawn, folder),
        )
    return [Probe(seed, pod, *(each[key(pod)] for each in opinions)) for pod in drawn.probes]


def describe(probe, ours):
    theirs = probe.expected
    return (
        f"seed {probe.seed}, pod {key(probe.manifest)}\n"
        f"only kube-scheduler: {sorted({*theirs.feasible} - {*ours.feasible})} ({theirs.message})\n"
        f"only Headrace: {sorted({*ours.feasible} - {*theirs.feasible})} ({ours.verdict})\n"
        f"{yaml.safe_dump(probe.manifest)}"
    )


@pytest.mark.parametrize("route", ["through_api", "through_manifests"])
def test_feasible_nodes_are_those_of_kube_scheduler(probes, route):
    differences = [
        describe(probe, ours)
        for probe in probes
        if (ours := getattr(probe, route)).feasible != probe.expected.feasible
    ]

    if differences:
        summary = f"{len(differences)} of {len(probes)} pods differ"
        pytest.fail("\n".join([summary, *differences[:MAX_SHOWN]]), pytrace=False)


def test_most_probes_fit_some_nodes_but_not_all(probes):
    telling = sum(0 < len(probe.expected.feasible) < len(random_nodes.NAMES) for probe in probes)

    assert telling > len(probes) / 2


def test_headrace_ruled_nodes_out_by_every_constraint(probes):
    verdicts = [probe.through_api.verdict for probe in probes if probe.through_api.verdict]
    causes = [cause for verdict in verdicts for cause in verdict.causes]

    of_devices = {name for name in get_args(Constraint) if name.startswith("Gpu")} - {"Gpus"}
    of_devices |= {"MigGeometry", "MpsMemory", "Partitioning", "ReservationSlot"}
    ours_alone = {"Unreadable", "NodePool", "Topology", "Other", *of_devices}
    # These clusters have no ResourceClaims: test_devices.py sees to "Devices".
    expected = {*get_args(Constraint)} - ours_alone - {"Devices"}
    assert {cause.constraint for cause in causes} == expected
    assert {c.subject for c in causes if c.constraint == "Resource"} == {*RESOURCES, "pods"}
    assert {verdict.reason for verdict in verdicts} == {
        "PodSchedulingErrors",
        "Gated",
        "VolumeNotReady",
    }


def test_kube_scheduler_ruled_nodes_out_by_every_filter(probes):
    messages = "\n".join(probe.expected.message for probe in probes)

    assert [complaint for complaint in KUBE_SCHEDULER_COMPLAINTS if complaint not in messages] == []
