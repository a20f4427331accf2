"""Headrace and the real kube-scheduler find the same nodes for random claims on random slices.

HEADRACE_TEST_SEEDS chooses the clusters.
"""

import os

import pytest
import yaml

from testbed import dra
from testbed.kube_scheduler import USER
from testbed.manifests import grant
from tests.differential import reference, subject
from tests.differential.random_devices import NODES, scenario
from tests.differential.staging import stage

SEEDS = range(*map(int, os.environ.get("HEADRACE_TEST_SEEDS", "0-2").split("-")))
# With consumable capacity on, kube-scheduler 1.34 crashes on pools of several slices.
GATES = "--feature-gates=DRADeviceTaints=true,DRAPartitionableDevices=true"


@pytest.mark.parametrize("seed", SEEDS)
def test_feasible_nodes_are_those_of_kube_scheduler(api, plane, seed, tmp_path):
    drawn = scenario(seed)
    claims = {each["metadata"]["name"]: each["spec"] for each in drawn.cluster}
    # Its own role lacks the kinds of the gates that are off by default.
    stage(api, [grant(USER, "cluster-admin"), *drawn.cluster])

    theirs = reference.ask_kube_scheduler(plane, api, drawn, flags=[GATES], may_fail=True)
    ours = subject.ask_through_manifests(drawn, tmp_path)

    differences = []
    for probe, (key, expected) in zip(drawn.probes, theirs.items(), strict=True):
        asked = yaml.safe_dump([claims[name] for name in dra.claim_names(probe)])
        verdict = ours[key].verdict
        is_blocked = verdict and verdict.reason == "ClaimNotReady"
        if (feasible := [] if is_blocked else ours[key].feasible) != expected.feasible:
            differences.append(f"{key}: {expected}\nHeadrace: {feasible}, {verdict}\n{asked}")
    if differences:
        pytest.fail("\n".join([f"{len(differences)} differ", *differences[:3]]), pytrace=False)
    telling = sum(0 < len(each.feasible) < len(NODES) for each in theirs.values())
    assert telling > len(theirs) / 3
    verdicts = [each.verdict for each in ours.values() if each.verdict]
    assert "Devices" in {cause.constraint for verdict in verdicts for cause in verdict.causes}
