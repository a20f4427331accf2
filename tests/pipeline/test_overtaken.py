"""Binders that come late or are paused, and whose clocks are wrong, on Kafka and the API server."""

import signal
import sys

from headrace.core.ledger.fold import fold
from headrace.core.state import ClusterState
from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline.allocator import Allocator
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.chart import kubeconfig_of
from testbed.controllers import terminating
from testbed.headrace_run import BYTECODE
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.processes import running
from testbed.sharing import priority_class
from testbed.waiting import background, soon

DAY_S = 86_400
TAINT = {"spec": {"taints": [{"key": "bad", "effect": "NoSchedule"}]}}


class Reader:
    def __init__(self, log):
        self._log, self.state, self.failures = log, ClusterState(), {}

    async def until(self, check):
        async def holds():
            history = self._log.history
            async for entry in history.read(self.state.chain.offset + 1, await history.end()):
                record = fold(self.state, entry.offset, entry.value).record
                for event in getattr(record, "events", ()):
                    if event.type in ("BindFailed", "EvictionFailed"):
                        self.failures[event.pod.removeprefix("default/")] = event.cause
            return check(self.state)

        await soon(holds)


def pinned(name, **spec):
    return pod(name, gpus=8, nodeSelector={"kubernetes.io/hostname": name}, **spec)


def fill(api, name):
    api.create(pod(f"on-{name}", gpus=8, scheduler="other", nodeName=name))


async def test_only_the_commands_that_still_hold_are_carried_out(
    api, client, kubeconfig, kafka_url, tmp_path
):
    def binder(ahead_s):
        words = [sys.executable, "-m", "testbed.skew", str(ahead_s), "run", "--role", "binder"]
        words += ["--log", kafka_url, "--kubeconfig", kubeconfig_of("binder", kubeconfig)]
        return running(words, tmp_path / f"binder{ahead_s}.out", BYTECODE)

    plain = ["filled", "tainted", "remade", "calm"]
    api.create(*map(node, [*plain, "dropped", "claimed", "paused", "last"]))
    api.create(priority_class("urgent", 90))
    api.create(*(pod(f"{name}-victim", gpus=8, nodeName=name) for name in ("dropped", "claimed")))
    api.create(*map(pinned, plain))
    api.create(*(pinned(name, priorityClassName="urgent") for name in ("dropped", "claimed")))
    async with open_log(parse_address(kafka_url), write=True) as log:
        informer, reader = Informer(client, log, Policy()), Reader(log)
        await informer.claim()
        async with background(informer.run()):
            async with background(Allocator(log).own()):
                await reader.until(lambda state: len(state.outstanding) == 6)
                await soon(lambda: sent(log, reader.state))
            fill(api, "filled")
            api.patch("Node", "tainted", TAINT)
            api.delete("Node", "remade")
            api.create(node("remade"))
            api.delete("Pod", "dropped")

            with binder(DAY_S) as ahead:
                await reader.until(lambda state: not state.outstanding)
                assert [name for name in plain if node_of(api, name)] == ["calm"]
                assert terminating(api) == {"claimed-victim"}
                assert reader.failures == {
                    "filled": "the node filled no longer has room for the pod",
                    "tainted": "the node tainted has a taint that the pod does not tolerate "
                    "(bad:NoSchedule)",
                    "remade": "the node remade was replaced by another of that name",
                    "dropped-victim": "the job that it was for no longer needs it",
                }
                await soon(lambda: "s ahead of the log's time" in ahead.output())
                ahead.stop()

            with binder(-360) as behind:
                async with background(Allocator(log).own()):
                    await soon(lambda: node_of(api, "remade"))
                    behind.send_signal(signal.SIGSTOP)
                    api.create(pinned("paused"), pinned("last"))
                    await reader.until(
                        lambda state: {"default/paused", "default/last"} <= set(state.outstanding)
                    )
                    fill(api, "paused")
                    await reader.until(lambda state: "default/on-paused" in state.pods)
                    behind.send_signal(signal.SIGCONT)

                    await reader.until(lambda _: "paused" in reader.failures)
                    await soon(lambda: node_of(api, "last"))
                    assert node_of(api, "paused") is None
                    await soon(lambda: "s behind the log's time" in behind.output())


async def sent(log, state):
    entries = log.commands.read(0, await log.commands.end())
    values = {entry.value async for entry in entries}
    return all(command.encode() in values for command in state.open_commands())
