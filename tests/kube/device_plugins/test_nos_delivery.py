"""A partition's outcome is final, and a plan that fails leaves nothing for the agent to do."""

import asyncio

import pytest

from headrace.clock import now_ms
from headrace.kube.api import ApiError, connect
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS, AgentSettings
from headrace.kube.device_plugins.nos_delivery import MARK_ANNOTATION, partition
from headrace_schemas.commands import CommandId, PartitionNode
from testbed.agents.kubelet import kubelets
from testbed.agents.nos_mig import MigAgent, mig_node
from testbed.agents.nos_mps import CONFIG_LABEL, CONFIG_MAP, NAMESPACE, MpsAgent, configs, mps_node
from testbed.agents.nos_node import NOS, slice_pod
from testbed.commands import LIFETIME_MS, until_expiry
from testbed.waiting import soon

DELIVERY = "headrace.kube.device_plugins.nos_delivery"
SUCCEEDED = "PartitionSucceeded"
WHOLE, SMALL, MIXED = {"7g.40gb": 1}, {"1g.5gb": 7}, {"3g.20gb": 1, "2g.10gb": 2}
HALVES, QUARTERS = {"20gb": 2}, {"10gb": 4}
BOTH_KINDS = pytest.mark.parametrize(
    ("kind", "before", "after"),
    [(MigAgent, WHOLE, SMALL), (MpsAgent, HALVES, QUARTERS)],
    ids=["mig", "mps"],
)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("testbed.agents.kubelet.ROUND_SECONDS", 0.01)
    for name, seconds in {"POLL_S": 0.01, "CONFIG_DELAY_S": 0, "PATIENCE_S": 0.3}.items():
        monkeypatch.setattr(f"{DELIVERY}.{name}", seconds)


@pytest.fixture
def expire(monkeypatch):
    """Moves the binder's clock past every command's expiry."""
    return lambda: monkeypatch.setattr(
        "testbed.commands.now_ms", lambda: now_ms() + 2 * LIFETIME_MS
    )


@pytest.fixture
def apply(client):
    def start(command, agents=DEFAULT_AGENTS, api=client):
        outcome = partition(api, command, until_expiry(command), agents)
        return asyncio.ensure_future(asyncio.wait_for(outcome, 30))

    return start


class Paused:
    """A binder's client that stops just before its nth write."""

    def __init__(self, client, nth):
        self._client, self._left = client, nth
        self.stopped, self.resume = asyncio.Event(), asyncio.Event()

    def __getattr__(self, name):
        return getattr(self._client, name)

    async def patch(self, *arguments):
        self._left -= 1
        if self._left == 0:
            self.stopped.set()
            await self.resume.wait()
        return await self._client.patch(*arguments)


def cut(agent, *cards, seq=1, log="log", **fields):
    def named(geometry):
        return tuple({agent.resource_prefix + k: n for k, n in card.items()} for card in geometry)

    usual = {
        "uid": metadata(agent)["uid"],
        "previous": named(agent.geometry()),
        "expires_ms": now_ms() + LIFETIME_MS,
    }
    return PartitionNode(
        id=CommandId(log=log, pool="default", seq=seq, index=0),
        node=agent.node,
        dialect=f"nos-{agent.kind}",
        cards=named(cards),
        **usual | fields,
    )


def metadata(agent):
    return agent.api.get("Node", agent.node)["metadata"]


def spec(agent):
    annotations, prefix = metadata(agent)["annotations"], f"{NOS}spec-gpu-"
    return {k.removeprefix(prefix): int(n) for k, n in annotations.items() if k.startswith(prefix)}


def plan_of(agent):
    """The plan id of a MIG node, or the configuration of an MPS node."""
    found = metadata(agent)
    labelled = found["labels"].get(CONFIG_LABEL)
    return found.get("annotations", {}).get(f"{NOS}spec-partitioning-plan", labelled)


def run_pod(agent, name, resource):
    agent.api.create(slice_pod(name, resource, nodeName=agent.node))
    # One round to admit it, and one to report it.
    agent.step()
    agent.step()


async def test_a_mig_spec_names_every_card_and_keeps_the_used_instance(api, apply):
    agent = MigAgent(api, "n1", WHOLE, MIXED, SMALL)
    run_pod(agent, "train", "mig-3g.20gb")
    wanted = [SMALL, {"3g.20gb": 1, "1g.5gb": 3}, SMALL]

    with kubelets(agent):
        assert (await apply(cut(agent, SMALL | {"7g.40gb": 0}, *wanted[1:]))).type == SUCCEEDED
        allocatable = api.get("Node", "n1")["status"]["allocatable"]

    assert spec(agent) == {"0-1g.5gb": 7, "1-3g.20gb": 1, "1-1g.5gb": 3, "2-1g.5gb": 7}
    assert allocatable["nvidia.com/mig-1g.5gb"] == "17"
    assert (agent.geometry(), agent.violations) == (wanted, [])


@BOTH_KINDS
async def test_an_equal_state_writes_nothing(api, apply, kind, before, after):
    agent = kind(api, "n1", before)
    untouched = metadata(agent)

    assert (await apply(cut(agent, before))).type == SUCCEEDED
    assert metadata(agent) == untouched


@BOTH_KINDS
async def test_an_earlier_command_never_undoes_a_later_one(api, apply, expire, kind, before, after):
    agent = kind(api, "n1", before)
    first = cut(agent, after)
    with kubelets(agent):
        twice = await asyncio.gather(apply(first), apply(first))
        assert [each.type for each in twice] == [SUCCEEDED] * 2
        # A new log counts from the start again.
        assert (await apply(cut(agent, before, seq=0, log="new"))).type == SUCCEEDED
    settled = metadata(agent)
    expire()

    assert (await apply(first)).cause == "a later command has overtaken this one"
    assert metadata(agent) == settled
    assert (agent.geometry(), agent.violations) == ([before], [])


async def test_a_mark_from_a_log_whose_time_was_ahead_stops_no_command_in_force(api, apply):
    agent = MigAgent(api, "n1", WHOLE)
    with kubelets(agent):
        await apply(cut(agent, SMALL, log="old", expires_ms=now_ms() + 86_400_000))

        assert (await apply(cut(agent, WHOLE))).type == SUCCEEDED


@BOTH_KINDS
async def test_a_success_stands_whatever_the_node_does_later(
    api, apply, expire, kind, before, after
):
    agent = kind(api, "n1", before)
    command = cut(agent, after)
    with kubelets(agent):
        await apply(command)
    api.patch("Node", "n1", {"status": {"allocatable": None, "capacity": None}}, "", "status")
    restarting = metadata(agent)
    expire()

    assert (await apply(command)).type == SUCCEEDED
    assert metadata(agent) == restarting


@pytest.mark.parametrize("ends", ["fails", "is overtaken"])
@pytest.mark.parametrize(
    ("kind", "before", "after", "nth"),
    [(MigAgent, WHOLE, SMALL, 1), *((MpsAgent, HALVES, QUARTERS, nth) for nth in (1, 2, 3))],
    ids=["spec", "mark", "key", "label"],
)
async def test_a_paused_binder_changes_nothing(api, client, apply, ends, kind, before, after, nth):
    agent = kind(api, "n1", before)
    command, paused = cut(agent, after, seq=9), Paused(client, nth)
    late = apply(command, api=paused)
    await paused.stopped.wait()

    other = command if ends == "fails" else cut(agent, after, seq=10)
    assert "expired" in (await apply(other.model_copy(update={"expires_ms": 0}))).cause
    ended = metadata(agent)
    paused.resume.set()

    assert (await late).type == "PartitionFailed"
    assert metadata(agent) == ended
    agent.step()
    assert (agent.geometry(), agent.violations) == ([before], [])


async def test_nothing_is_cut_until_the_agent_counts_every_bound_pod(api, apply):
    agent = MigAgent(api, "n1", WHOLE, MIXED)
    run_pod(agent, "gone", "mig-3g.20gb")
    api.delete("Pod", "gone")
    api.create(slice_pod("new", "mig-3g.20gb", nodeName="n1"))
    first_plan = plan_of(agent)

    unadmitted = await apply(cut(agent, SMALL, MIXED, expires_ms=0))
    assert unadmitted.cause == "the command expired: the kubelet has not admitted default/new"

    agent.stuck = True
    run_pod(agent, "more", "mig-2g.10gb")
    unreported = await apply(cut(agent, SMALL, MIXED, seq=2, expires_ms=now_ms() + 200))
    assert "does not report the 1 x nvidia.com/mig-2g.10gb of bound pods" in unreported.cause
    assert plan_of(agent) == first_plan

    waiting = apply(cut(agent, SMALL, MIXED, seq=3))
    agent.stuck = False
    with kubelets(agent):
        assert (await waiting).type == SUCCEEDED
    assert agent.violations == []


@pytest.mark.parametrize(
    ("fields", "labels", "cause"),
    [
        ({"uid": "namesake"}, {}, "the node is gone"),
        ({}, {f"{NOS}gpu-partitioning": None}, "no longer a nos-mig node"),
        ({}, {"nvidia.com/gpu.count": "many"}, "GPUs cannot be read: the label"),
        (
            {"previous": ({},)},
            {},
            "somebody else has partitioned the node, into 1 x nvidia.com/mig-7g",
        ),
        ({}, {}, "would drop used slices: 1 x nvidia.com/mig-7g.40gb on card 0"),
    ],
)
async def test_a_node_that_is_not_as_planned_keeps_its_spec(api, apply, fields, labels, cause):
    agent = MigAgent(api, "n1", WHOLE)
    run_pod(agent, "train", "mig-7g.40gb")
    api.patch("Node", "n1", {"metadata": {"labels": labels}})

    assert cause in (await apply(cut(agent, SMALL, **fields))).cause
    assert spec(agent) == {"0-7g.40gb": 1}


async def test_an_echoed_plan_that_the_positions_forbid_is_withdrawn(api, apply):
    agent = MigAgent(api, "n1", SMALL)
    # At position 6, which leaves the 3g instance only 0 to 3, and so room for three small ones.
    run_pod(agent, "last", "mig-1g.5gb")

    with kubelets(agent):
        outcome = await apply(cut(agent, {"3g.20gb": 1, "1g.5gb": 4}))
        assert (
            "could not be partitioned as planned: the agent reports 1 x nvidia.com/mig-1g"
            in outcome.cause
        )
        # The plan would be possible now.
        api.delete("Pod", "last")
        await soon(lambda: not agent.used)
    agent.step()

    assert spec(agent) == {"0-1g.5gb": 1}
    assert (agent.geometry(), agent.violations) == ([{"1g.5gb": 1}], [])


@BOTH_KINDS
async def test_a_stuck_agent_finds_nothing_to_do_when_it_wakes(
    api, apply, expire, kind, before, after
):
    agent = kind(api, "n1", before)
    command, first_plan = cut(agent, after), plan_of(agent)
    applying = apply(command)
    await soon(lambda: plan_of(agent) != first_plan)
    expire()

    outcome = await applying
    assert outcome.cause.startswith("the command expired: the agent")
    assert await apply(command) == outcome
    agent.step()
    assert (agent.geometry(), agent.violations) == ([before], [])


async def test_an_echo_that_comes_before_the_new_slices_is_no_failure(api, apply, monkeypatch):
    monkeypatch.setattr(f"{DELIVERY}.PATIENCE_S", 60)
    agent = MigAgent(api, "n1", WHOLE)
    applying = apply(cut(agent, SMALL))
    await soon(lambda: spec(agent) == {"0-1g.5gb": 7})
    echo = {f"{NOS}status-partitioning-plan": plan_of(agent)}
    api.patch("Node", "n1", {"metadata": {"annotations": echo}})

    done, _ = await asyncio.wait([applying], timeout=0.1)
    assert not done
    with kubelets(agent):
        assert (await applying).type == SUCCEEDED


async def test_a_plan_is_not_done_before_the_kubelet_offers_it(api, apply, expire):
    with mig_node(api, "n1", WHOLE) as agent:
        agent.publishing = False
        applying = apply(cut(agent, SMALL))
        await soon(lambda: f"{NOS}status-gpu-0-1g.5gb-free" in metadata(agent)["annotations"])
        expire()

        assert "the kubelet still offers 1 x nvidia.com/mig-7g.40gb" in (await applying).cause


async def test_somebody_elses_plan_is_left_alone(api, apply):
    agent = MigAgent(api, "n1", WHOLE)
    crashing = apply(command := cut(agent, SMALL))
    await soon(lambda: spec(agent) == {"0-1g.5gb": 7})
    crashing.cancel()
    api.patch("Node", "n1", {"metadata": {"annotations": {f"{NOS}spec-partitioning-plan": "7"}}})

    assert (await apply(command)).cause == "somebody else has given the node another plan"
    assert (plan_of(agent), spec(agent)) == ("7", {"0-1g.5gb": 7})


async def test_nodes_with_like_and_long_names_share_one_config_map(api, apply):
    long = "gpu." * 60
    agents = [MpsAgent(api, name, HALVES, {}) for name in ("node-1", "node-10", "node-1-2")]
    agents += [MpsAgent(api, long + end, {}, {}) for end in "ab"]
    bystander = MpsAgent(api, "node-1-1768471200", HALVES)
    api.patch("ConfigMap", CONFIG_MAP, {"data": {"node-1-custom": "version: v1"}}, NAMESPACE)

    with kubelets(*agents):
        for seq, cards in enumerate(([QUARTERS, {"5gb": 1, "30gb": 1}], [{}, {}])):
            outcomes = await asyncio.gather(*(apply(cut(each, *cards, seq=seq)) for each in agents))
            assert {each.type for each in outcomes} == {SUCCEEDED}
            assert [(each.geometry(), each.violations) for each in agents] == [(cards, [])] * 5

    assert set(configs(api)) == {"default", "node-1-custom", *map(plan_of, [*agents, bystander])}
    assert len(configs(api)) == 8


async def test_the_label_waits_for_the_key_and_a_restarted_binder_goes_on(api, apply, monkeypatch):
    with mps_node(api, "n1", {}) as agent:
        monkeypatch.setattr(f"{DELIVERY}.CONFIG_DELAY_S", 60)
        command = cut(agent, QUARTERS)
        crashing = apply(command)
        await soon(lambda: len(configs(api)) == 2)
        assert plan_of(agent) is None
        crashing.cancel()

        monkeypatch.setattr(f"{DELIVERY}.CONFIG_DELAY_S", 0)
        assert (await apply(command)).type == SUCCEEDED
    assert (agent.geometry(), agent.violations) == ([QUARTERS], [])


async def test_a_plugin_that_drops_the_id_of_a_used_slice_goes_back(api, apply, monkeypatch):
    agent = MpsAgent(api, "n1", QUARTERS)
    # It gets replica 3, so the one replica of the new configuration would seem free.
    run_pod(agent, "train", "gpu-10gb")
    keys = set(configs(api))

    with kubelets(agent):
        outcome = await apply(cut(agent, {"10gb": 1, "20gb": 1}))
        await soon(lambda: agent.geometry() == [QUARTERS])

    assert "the agent reports 2 x nvidia.com/gpu-10gb" in outcome.cause
    assert (set(configs(api)), agent.violations) == (keys, [])


async def test_a_plugin_that_offers_nothing_gets_its_old_configuration_back(api, apply, expire):
    with mps_node(api, "n1", HALVES) as agent:
        agent.failing = True
        applying = apply(cut(agent, QUARTERS))
        await soon(lambda: not metadata(agent).get("annotations", {}).keys() - {MARK_ANNOTATION})
        agent.failing = False
        expire()

        assert "the agent reports nothing, not 4 x nvidia.com/gpu-10gb" in (await applying).cause
        await soon(lambda: agent.geometry() == [HALVES])


async def test_a_config_map_that_is_out_of_reach_is_named(api, apply):
    agent = MpsAgent(api, "n1", {})
    forbidden = await apply(cut(agent, HALVES), AgentSettings(mps_config_map="default/other"))
    api.delete("ConfigMap", CONFIG_MAP, NAMESPACE)
    missing = await apply(cut(agent, HALVES, seq=2))

    assert 'cannot get resource "configmaps" in API group "" in the namespace' in forbidden.cause
    assert f'configmaps "{CONFIG_MAP}" not found' in missing.cause
    assert plan_of(agent) is None


async def test_without_leave_to_patch_nodes_only_a_plan_that_was_sent_stays_open(
    api, plane, apply, expire
):
    agent = MigAgent(api, "n1", WHOLE)
    command = cut(agent, SMALL)
    # This user may read nodes and pods, as one without the optional role may.
    async with connect(str(plane.kubeconfig_for("system:kube-scheduler")), None) as reader:
        assert 'cannot patch resource "nodes"' in (await apply(command, api=reader)).cause

        crashing = apply(sent := cut(agent, SMALL, seq=2))
        await soon(lambda: spec(agent) == {"0-1g.5gb": 7})
        crashing.cancel()
        expire()
        with pytest.raises(ApiError, match="cannot patch"):
            await apply(sent, api=reader)
