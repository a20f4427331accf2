"""What `plan` makes of the gangs and annotations of KAI-Scheduler, Volcano and Kubernetes."""

import pytest

from tests.cli.test_fault_cases import CASES, RUNNING, outcomes

BIND, PENDING = "bind n1", "pending"
OUTCOMES = {
    "min-subgroup": {"serve-a-0": RUNNING, "serve-b-1": RUNNING, "opt-main-0": BIND},
    "kai-subgroup-min-zero": {"a-0": RUNNING, "b-0": PENDING},
    "kai-staleness-grace-ignored": {"p-0": RUNNING},
    "kai-batch-min-member": dict.fromkeys(("train-0", "train-1", "train-2"), PENDING),
    "kai-topology-alias": {"p": BIND},
    "kai-move-lws-replacement": {"llm-0": RUNNING, "llm-0-1": BIND},
    "kai-move-rayservice-new-worker": {"head": RUNNING, "w-0": RUNNING, "w-1": BIND},
    "k8s-native-podgroup": {"p-0": PENDING, "p-1": PENDING},
}


@pytest.mark.parametrize("case", OUTCOMES)
def test_the_plan_is_right(headrace, case):
    assert outcomes(headrace, case) == OUTCOMES[case]


@pytest.mark.parametrize(("now", "victim"), [("01:00:10", RUNNING), ("02:00:00", "evict")])
def test_nobody_is_evicted_within_a_preemption_delay(headrace, now, victim):
    options = "--now", f"2026-01-01T{now}Z", "--json"

    pods = headrace("plan", CASES / "kai-preemption-delay.yaml", *options).json["pods"]

    assert pods["default/victim"]["outcome"] == victim
    assert ("preemption delay of 3600 s" in pods["default/new"]["message"]) == (victim == RUNNING)
