"""Kafka and the API server go away under load."""

import asyncio
from functools import partial

import pytest

from headrace.log.address import parse_address
from headrace.log.interface import Message
from headrace.log.opening import open_log
from testbed.broker import kafka_broker, kafka_cluster
from testbed.chaos.kafka import Kafka
from testbed.chaos.load import NODE_GPUS
from testbed.chaos.trial import WORKER, under_load
from testbed.headrace_run import ROLES
from testbed.manifests import node, pod
from testbed.notices import node_of, told

pytestmark = [pytest.mark.usefixtures("api", "kubeconfig"), pytest.mark.timeout(900)]


def test_the_watch_sees_an_overcommit_that_soon_passes(plane, tmp_path):
    with under_load(plane, "kafka://127.0.0.1:1", tmp_path) as trial:
        trial.until(lambda: trial.watch.is_live)
        trial.api.create(pod("large", gpus=NODE_GPUS + 1, nodeName="default-0"))
        trial.api.delete("Pod", "large")

        assert trial.until(lambda: trial.watch.overcommits)[0] == "default-0: large"


def set_trap(trial, name):
    """A pod that waits for a full node. Only a stale view could bind it after `spring_trap`."""
    trial.gpus[name] = 1
    ours = {"tolerations": [{"key": name}], "nodeSelector": {"kubernetes.io/hostname": name}}
    trial.api.create(
        node(name, gpus=1, taints=[{"key": name, "effect": "NoSchedule"}]),
        pod(f"{name}-tenant", scheduler="another", nodeName=name),
        pod(name, labels={"kai.scheduler/queue": "default"}, **ours),
        ordered=True,
    )
    trial.until(partial(told, trial.api, name, "insufficient GPUs"))


def spring_trap(trial, name):
    trial.api.patch("Node", name, {"spec": {"unschedulable": True}})
    # Live watches of two kinds keep no order among changes that are a moment apart.
    submitted = trial.load.submitted
    trial.until(lambda: trial.load.submitted > submitted + 1)
    trial.api.delete("Pod", f"{name}-tenant")


def test_roles_ride_out_a_restart_of_either_server(plane, tmp_path):
    with (
        kafka_broker() as broker,
        under_load(plane, f"kafka://{broker.address}", tmp_path) as trial,
    ):
        informer, *_ = [trial.start(role) for role in ROLES]
        set_trap(trial, "first")
        set_trap(trial, "second")

        trial.until_scheduling()
        broker.kill()
        spring_trap(trial, "first")
        broker.start()
        trial.check()

        trial.until_scheduling()
        with plane.apiserver_down():
            trial.until(lambda: "lost the watch" in informer.output())
        spring_trap(trial, "second")
        trial.check()
        assert (node_of(trial.api, "first"), node_of(trial.api, "second")) == (None, None)

        losses = informer.output().count("lost the watch")
        broker.kill()
        with plane.apiserver_down():
            # It now has news that it cannot append.
            trial.until(lambda: informer.output().count("lost the watch") > losses)
            trial.stop(*trial.alive)


async def create_log(address):
    async with open_log(address, write=True) as log:
        await log.history.append([Message("Note", b"note")])


def test_one_broker_of_three_is_killed(plane, tmp_path):
    with kafka_cluster(3) as brokers:
        log = f"kafka://{','.join(broker.address for broker in brokers)}"
        with under_load(plane, log, tmp_path) as trial:
            for role in ROLES:
                trial.start(role)
            trial.until_scheduling()
            assert trial.kafka.copies() == {(3, 2)}

            leader, coordinator = trial.kafka.log_leader(), trial.kafka.coordinator()
            brokers[leader - 1].kill()
            # These start while the others still name the dead broker to their clients.
            trial.start(*WORKER)
            asyncio.run(create_log(parse_address(f"{log}/early")))
            trial.until_workers(2)
            trial.check()

            asyncio.run(create_log(late := parse_address(f"{log}/late")))
            assert Kafka(late).copies() == {(3, 2)}

            if coordinator != leader:
                brokers[leader - 1].start()
                trial.until(trial.kafka.is_in_sync)
                brokers[trial.kafka.coordinator() - 1].kill()
                trial.until_workers(2)
                trial.check()
