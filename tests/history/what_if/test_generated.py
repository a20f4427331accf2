"""Reruns of a history that uses every feature."""

from collections import Counter

import pytest

from headrace_schemas import Decision, Policy
from headrace_schemas.records import decode_record
from testbed.workload.history import generate
from tests.history.what_if.asking import ask

# Moving one job at a time keeps the searches short.
POLICY = Policy(max_moved_jobs=1)


def generated(**settings):
    messages = []
    generate(messages.append, policy=POLICY, **settings)
    return messages


@pytest.fixture(scope="module")
def history():
    return generated(seed=1, nodes=6, events=900)


def test_the_history_has_everything_and_depends_on_its_seed_alone(history):
    records = (decode_record(message.value) for message in history)
    groups = [group for each in records if isinstance(each, Decision) for group in each.groups]
    steps = Counter((group.action, step.step) for group in groups for step in group.steps)
    bound = {group.job.split("/")[1].split("-")[0] for group in groups if group.job}
    start = generated(seed=1, nodes=6, events=100)

    assert steps["reclaim", "evict"]
    assert steps["partition", "partition"]
    assert bound >= {"fraction", "hami", "tke", "mig", "mps", "pair", "trial"}
    assert start == history[: len(start)] != generated(seed=2, nodes=6, events=100)


async def test_no_change_reproduces_it_exactly(history, tmp_path):
    result = await ask(tmp_path / "log.db", history)

    assert result.rerun == result.recorded
    assert result.reproduced
    assert result.recorded.total.evictions


async def test_so_does_a_rerun_from_the_middle_of_an_eviction(history, tmp_path):
    since = max(at for at, each in enumerate(history) if b'"EvictionSucceeded"' in each.value)

    result = await ask(tmp_path / "log.db", history, since=since)

    assert result.rerun == result.recorded
    assert result.recorded.total.pods
