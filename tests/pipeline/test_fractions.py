"""From pending to running on NVIDIA's plugin, through the informer, allocator and binder."""

import pytest

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.agents.kubelet import kubelets
from testbed.agents.nvidia import NvidiaNode, fraction_pod, nvidia_node, reservations
from testbed.manifests import pod
from testbed.notices import node_of, told
from testbed.sharing import priority_class
from testbed.waiting import background, soon
from tests.pipeline.roles import run_binder


@pytest.fixture
async def kafka_log(kafka_url):
    async with open_log(parse_address(kafka_url), write=True) as opened:
        yield opened


def running(api):
    pods = (each for each in api.list("Pod") if each["metadata"]["namespace"] == "default")
    return {each["metadata"]["name"] for each in pods if each["status"]["phase"] == "Running"}


async def test_fractions_share_cards_and_then_leave_them_to_a_whole_card_pod(
    api, client, kafka_log
):
    informer = Informer(client, kafka_log, Policy())
    await informer.claim()
    sharers = {
        "half": {"gpu-fraction": "0.5"},
        "by-memory": {"gpu-memory": "20000"},
        "pair": {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"},
    }

    with nvidia_node(api, cards=2) as n1:
        api.create(fraction_pod("pair", sharers["pair"]))
        async with background(
            informer.run(), run_allocator(kafka_log), run_binder(client, kafka_log)
        ):
            await soon(lambda: running(api) == {"pair"})
            api.create(*(fraction_pod(name, sharers[name]) for name in ("half", "by-memory")))
            await soon(lambda: running(api) == set(sharers))
            assert sorted(n1.cards_of("pair")) == sorted(n1.uuids)
            assert sorted(n1.cards_of("half") + n1.cards_of("by-memory")) == sorted(n1.uuids)

            api.create(pod("whole"))
            await soon(lambda: told(api, "whole", "GPU"))
            api.delete("Pod", "pair")
            api.delete("Pod", "half")
            assert await soon(lambda: n1.cards_of("whole")) == n1.cards_of("half")
            assert len(reservations(api)) == 1


async def test_a_whole_card_pod_waits_until_a_lost_reservation_is_back(api, all_roles):
    def reservation_pods():
        return [each for each in api.list("Pod") if each["metadata"]["namespace"] != "default"]

    with nvidia_node(api, cards=3) as n1:
        api.create(fraction_pod("half", {"gpu-fraction": "0.5"}))
        async with background(all_roles()):
            [shared] = await soon(lambda: n1.cards_of("half"))
            # A pod with two cards would get the shared one, and the next reservation would not.
            first, second = (each for each in n1.uuids if each != shared)
            n1.preference, n1.paused = [first, shared, second], True
            lost = reservations(api)[0]["metadata"]
            api.delete("Pod", lost["name"], lost["namespace"])
            api.create(pod("whole", gpus=2))
            await soon(lambda: told(api, "whole", "a shared card has lost its reservation pod"))

            n1.paused = False
            assert await soon(lambda: n1.cards_of("whole")) == [first, second]
            [kept] = reservation_pods()
            assert n1.cards_of(kept["metadata"]["name"], "hold") == [shared]


async def test_a_fraction_that_the_webhook_missed_is_told_so_and_evicts_nobody(api, all_roles):
    missed = fraction_pod("missed", {"gpu-fraction": "0.5"}, priorityClassName="urgent")
    del missed["spec"]["containers"][0]["env"]
    prepared = fraction_pod("prepared", {"gpu-fraction": "0.5"}, priorityClassName="urgent")

    with nvidia_node(api, cards=1):
        api.create(priority_class("urgent", 90), pod("low"), ordered=True)
        async with background(all_roles()):
            await soon(lambda: running(api) == {"low"})
            api.create(missed)
            await soon(lambda: told(api, "missed", "Then create the pod again"))
            assert "deletionTimestamp" not in api.get("Pod", "low")["metadata"]

            api.create(prepared)
            await soon(lambda: running(api) == {"prepared"})
            assert node_of(api, "missed") is None


async def test_replicas_and_static_mig_instances_are_counted(api, all_roles):
    agents = (
        NvidiaNode(api, "sliced", cards=1, replicas=2),
        NvidiaNode(api, "mig", 1, mig={"3g.20gb": 2}),
    )
    instance = {
        "name": "main",
        "image": "none",
        "resources": {"limits": {"nvidia.com/mig-3g.20gb": 1}},
    }
    api.create(*(pod(f"replica{n}") for n in range(3)), ordered=True)
    api.create(*(pod(f"mig{n}", containers=[instance]) for n in range(3)), ordered=True)

    with kubelets(*agents):
        async with background(all_roles()):
            await soon(lambda: len(running(api)) == 4)
            await soon(lambda: told(api, "replica2", "GPU") and told(api, "mig2", "mig-3g.20gb"))

    assert [node_of(api, name) for name in sorted(running(api))] == ["mig"] * 2 + ["sliced"] * 2
    assert [each.violations for each in agents] == [[], []]
