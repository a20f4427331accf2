"""Teams take back their quota, through the Eviction API and within disruption budgets."""

from headrace.pipeline.allocator import run_allocator
from headrace.pipeline.informer.role import Informer
from headrace_schemas.events import Policy
from testbed.controllers import allow_disruptions, controllers, start_pod, terminating
from testbed.headrace_run import ROLES, headrace_run, report, stop_cleanly, table
from testbed.manifests import GPU, node, pod
from testbed.notices import condition, events, node_of, told
from testbed.placement import Placement
from testbed.sharing import disruption_budget, install_crds, member, pod_group, queue
from testbed.waiting import background, eventually, soon
from tests.pipeline.roles import run_binder

GUARDED = {"tier": "guarded"}


def in_queue(name, team, labels=(), **fields):
    return pod(name, labels={"kai.scheduler/queue": team, **dict(labels)}, **fields)


def status(api, kind, name):
    return api.get(kind, name).get("status", {})


def gpus_in_status(api, team):
    fields = ("allocated", "requested", "fairShare")
    return [status(api, "Queue", team).get(field, {}).get(GPU) for field in fields]


def test_a_gang_reclaims_its_quota_within_a_budget(api, plane, kubeconfig, kafka_url, tmp_path):
    install_crds(api)
    api.create(node("n1", gpus=4), node("n2", gpus=4), queue("org", quota=8))
    api.create(queue("vision", "org", quota=4), queue("speech", "org", quota=4))
    api.create(disruption_budget("guard", GUARDED, minAvailable=4))
    # The guarded pods are the youngest, and so would be the first to go.
    loose, guarded = ["a0", "a1", "a2"], ["g0", "g1", "g2", "g3", "g4"]
    api.create(*(in_queue(name, "vision") for name in loose))
    api.create(*(in_queue(name, "vision", GUARDED) for name in guarded))
    gang = [f"worker{i}" for i in range(4)]

    with (
        controllers(plane, "disruption"),
        headrace_run(kafka_url, kubeconfig, tmp_path, *ROLES) as processes,
    ):
        eventually(lambda: Placement(api).bound == 8)
        for name in loose + guarded:
            start_pod(api, name)
        eventually(lambda: status(api, "PodDisruptionBudget", "guard")["disruptionsAllowed"] == 1)
        eventually(lambda: gpus_in_status(api, "vision") == ["8", "8", "8"])

        api.create(pod_group("train", "speech", min_member=4))
        api.create(*(member(pod(name), "train") for name in gang))
        eventually(lambda: len(terminating(api)) == 4)
        victims = sorted(terminating(api))
        assert victims[:3] == loose
        eventually(lambda: all(events(api, name, "Pipelined") for name in gang))
        assert {condition(api, name)["reason"] for name in gang} == {"WaitingForRoom"}
        for name in victims:
            assert eventually(lambda name=name: events(api, name, "Evict")) == [
                'Reclaimed for job default/train, since queue "speech" is below its share'
            ]

        # A verdict on a later pod shows that the allocator has seen the room of all but one.
        for name in victims[:-1]:
            api.delete("Pod", name)
            api.create(in_queue(name, "vision"))
        eventually(lambda: all(told(api, name, "insufficient GPUs") for name in victims[:-1]))
        assert [node_of(api, name) for name in gang] == [None] * 4

        api.delete("Pod", victims[-1])
        api.create(in_queue(victims[-1], "vision", GUARDED))
        eventually(lambda: all(node_of(api, name) for name in gang))
        eventually(lambda: told(api, victims[-1], "insufficient GPUs"))

        eventually(lambda: gpus_in_status(api, "vision") == ["4", "8", "4"])
        eventually(lambda: gpus_in_status(api, "speech") == ["4", "4", "4"])
        eventually(lambda: gpus_in_status(api, "org") == ["8", "12", "8"])
        assert status(api, "Queue", "org")["childQueues"] == ["speech", "vision"]
        group = status(api, "PodGroup", "train")
        assert group["resourcesStatus"]["allocated"] == {GPU: "4", "cpu": "4", "memory": "4Gi"}
        assert "schedulingConditions" not in group
        stop_cleanly(*processes)

    rows = table(kafka_url, "queues")
    assert {
        name: (row["allocated"]["gpu"], row["fair_share"]["gpu"]) for name, row in rows.items()
    } == {"org": (8, 8), "speech": (4, 4), "vision": (4, 4)}
    assert terminating(api) == set()
    assert {name for name in loose + guarded if node_of(api, name)} == {*guarded} - {*victims}
    assert sum(event["reason"] == "Evict" for event in api.list("Event")) == 4
    assert Placement(api).overcommitted() == []
    replay = report("replay", kafka_url)
    assert replay["decisions"] >= 4
    assert replay["diverged"] == replay["unreadable"] == 0


def create_borrower_and_owner(api):
    install_crds(api)
    api.create(node("n1", gpus=1), queue("vision", quota=0), queue("speech", quota=1))
    api.create(in_queue("borrower", "vision", GUARDED, nodeName="n1"), in_queue("owner", "speech"))
    start_pod(api, "borrower")


async def test_a_budget_that_tightens_after_the_decision_spares_the_pod(
    api, client, log, monkeypatch
):
    monkeypatch.setattr("headrace.core.ledger.decisions.FIRST_EVICTION_RETRY_MS", 1_000)
    create_borrower_and_owner(api)
    api.create(disruption_budget("guard", GUARDED, minAvailable=0))
    allow_disruptions(api, "guard", 1)
    informer = Informer(client, log, Policy())
    await informer.claim()

    async with background(informer.run(), run_allocator(log)):
        await soon(log.commands.end)
        allow_disruptions(api, "guard", 0)
        async with background(run_binder(client, log)):
            await soon(lambda: told(api, "owner", "guard"))
            assert terminating(api) == set()
            records = [each.value async for each in log.history.read(0, await log.history.end())]
            (failure,) = (record for record in records if b"EvictionFailed" in record)
            assert b"The disruption budget guard needs" in failure

            allow_disruptions(api, "guard", 1)
            assert await soon(lambda: terminating(api)) == {"borrower"}
            api.delete("Pod", "borrower")
            assert await soon(lambda: node_of(api, "owner")) == "n1"


def test_no_evictions_leaves_the_borrower_alone(api, kubeconfig, tmp_path):
    create_borrower_and_owner(api)
    log = str(tmp_path / "log.db")

    with headrace_run(log, kubeconfig, tmp_path, options=["--no-evictions"]) as processes:
        eventually(lambda: told(api, "owner", "insufficient GPUs"))
        assert terminating(api) == set()

        api.delete("Pod", "borrower")
        assert eventually(lambda: node_of(api, "owner")) == "n1"
        stop_cleanly(*processes)

    assert events(api, "borrower", "Evict") == []
