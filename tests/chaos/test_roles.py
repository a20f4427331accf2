"""Processes that are killed, frozen and replaced, under load."""

import os
import random
import signal

import pytest

from testbed.chaos.trial import WORKER, under_load
from testbed.headrace_run import ROLES

# Half of them are with one pool, and half with two.
RESTARTS = int(os.environ.get("HEADRACE_TEST_RESTARTS", 2))
RESTARTS_ON_ONE_LOG = 5

pytestmark = [pytest.mark.usefixtures("api", "kubeconfig"), pytest.mark.timeout(900)]


def test_each_role_is_killed_and_started_again(plane, kafka_url, tmp_path):
    with under_load(plane, kafka_url, tmp_path) as trial:
        processes = {role: trial.start(role) for role in ROLES}
        trial.until_scheduling()
        # Scheduling does not wait for the processor, so its turn can run beside another's.
        for roles in (["informer"], ["binder"], WORKER):
            trial.kill(*(processes[role] for role in roles))
            processes |= {role: trial.start(role) for role in roles}
            trial.check(tables=roles is WORKER)


def test_standbys_take_over_from_the_frozen_and_the_killed(plane, kafka_url, tmp_path):
    with under_load(plane, kafka_url, tmp_path) as trial:
        for role in ROLES * 2:
            trial.start(role)
        trial.until_workers(2)
        for role in ("informer", "binder", "allocator"):
            trial.until_scheduling()
            frozen = trial.at_work(role)
            frozen.send_signal(signal.SIGSTOP)
            trial.until_scheduling()
            frozen.send_signal(signal.SIGCONT)
            trial.at_work(role)
            trial.check(tables=False)

        trial.until_workers(2)
        for roles in (("informer", "processor"), ("binder", "allocator")):
            trial.kill(*map(trial.at_work, roles))
            trial.check()


@pytest.mark.parametrize("first", range(0, RESTARTS // 2, RESTARTS_ON_ONE_LOG))
@pytest.mark.parametrize("pools", [["default"], ["default", "a100"]], ids=",".join)
def test_second_workers_come_and_go(plane, kafka_url, tmp_path, pools, first):
    dice = random.Random(first)
    with under_load(plane, kafka_url, tmp_path, pools) as trial:
        trial.start("informer")
        trial.start("binder")
        workers = [trial.start(*WORKER)]
        for turn in range(first, RESTARTS // 2)[:RESTARTS_ON_ONE_LOG]:
            if turn != first:
                # One that was killed counts as a member until its session ends.
                trial.until_workers(1)
            workers.append(trial.start(*WORKER))
            trial.until_workers(2)
            trial.until_scheduling()
            end = trial.stop if (turn + len(pools)) % 2 else trial.kill
            end(workers.pop(dice.randrange(2)))
            trial.check()
