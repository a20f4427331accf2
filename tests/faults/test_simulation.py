"""The simulation can be trusted: it repeats itself exactly, and its referee has eyes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.faults.referee import Violation
from testbed.faults.storm import run_seed
from testbed.faults.world import simulate
from testbed.manifests import node, pod


def test_a_seed_gives_the_same_log_in_any_process():
    command = [sys.executable, "-m", "testbed.faults", "--seed", "3"]
    traces = [
        subprocess.check_output(
            command, cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": hash_seed}
        )
        for hash_seed in "12"
    ]

    assert traces[0] == traces[1]
    assert traces[0].decode().endswith(f" {run_seed(3).log_hash}\n")
    assert run_seed(3).log_hash != run_seed(4).log_hash


@pytest.mark.parametrize(
    ("gpus", "complaint"), [(2, "n1 is overbooked by {'gpus': 1}"), (1, "by no decision in force")]
)
def test_the_referee_sees_a_bind_behind_the_schedulers_back(gpus, complaint):
    async def bind_by_hand(world):
        world.create(node("n1", gpus=1), pod("train", gpus=gpus))
        world.store.update("pods", "train", {"spec": {"nodeName": "n1"}})

    with pytest.raises(Violation, match=complaint):
        simulate(bind_by_hand)


def test_a_pod_that_is_forgotten_is_a_violation():
    async def without_an_allocator(world):
        world.create(node("n1"), pod("train"))
        world.start("informer")
        await world.settle(limit_s=10)

    with pytest.raises(Violation, match="train fits, and is not bound"):
        simulate(without_an_allocator)
