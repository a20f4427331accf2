"""The simulation can be trusted: it repeats itself exactly, and it finds planted bugs."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from headrace.core.chain import Chain
from headrace.kube.api import Api
from testbed.faults.referee import Violation
from testbed.faults.storm import run_seed
from testbed.faults.world import simulate
from testbed.manifests import node, pod

# A planted bug shows in a few seeds of each hundred, and the search stops at the first.
SEEDS = 100


def first_violation():
    with pytest.raises(Violation) as caught:
        list(map(partial(run_seed, only=["races"]), range(SEEDS)))
    return caught.value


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


def test_without_fencing_a_zombie_binds_and_the_seed_shows_it_again(monkeypatch):
    judge = Chain.rejection

    def whatever_the_epoch(chain, decision):
        return judge(chain, decision.model_copy(update={"epoch": chain.allocator.epoch}))

    monkeypatch.setattr(Chain, "rejection", whatever_the_epoch)

    violation = first_violation()

    assert "by no decision in force" in str(violation) or "Unfenced" in str(violation)
    (note,) = violation.__notes__
    with pytest.raises(Violation) as again:
        run_seed(int(re.search("testbed.faults --seed (.*) --only races", note)[1]), only=["races"])
    assert str(again.value) == str(violation)


def test_without_the_binds_precondition_a_revoked_command_binds(monkeypatch):
    post = Api.post

    def whatever_the_version(api, path, body):
        if path.endswith("/binding"):
            del body["metadata"]["resourceVersion"]
        return post(api, path, body)

    monkeypatch.setattr(Api, "post", whatever_the_version)

    assert re.search("was bound to|is overbooked|while its lock", str(first_violation()))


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
