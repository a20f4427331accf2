import json
import shlex

import pytest

from headrace.cli.views.explain import print_explanation
from headrace_schemas import WatchLost
from testbed import manifests, sharing
from testbed.jobs import job
from tests.core.engine.world import World, owner, pending, running
from tests.core.fold.stories import cluster, node, pod
from tests.core.placement.storage import csi_disk, csi_node, mounts
from tests.history.explain.sharing import share, shared

TAINT = {"key": "pool", "value": "x", "effect": "NoSchedule"}
NOWHERE = {"matchExpressions": [{"key": "zone", "operator": "Exists"}]}
AFFINITY = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [NOWHERE]}}
STATEFUL_SET = {
    "apiVersion": "apps/v1",
    "kind": "StatefulSet",
    "metadata": {"name": "new", "uid": "new"},
}


def remedies(found):
    return [[change.message for change in each.changes] for each in found.waiting.remedies]


@pytest.mark.parametrize(
    ("of_node", "of_pod", "remedy"),
    [
        ({"taints": [TAINT]}, {}, ["Tolerate the taint pool=x:NoSchedule"]),
        ({"unschedulable": True}, {}, ["Uncordon n1"]),
        ({}, {"nodeSelector": {"zone": "b"}}, ["Drop the node selector zone=b"]),
        ({}, {"affinity": {"nodeAffinity": AFFINITY}}, ["Drop the required node affinity"]),
        ({}, {"schedulingGates": [{"name": "g"}]}, ["Remove the scheduling gates"]),
        ({}, {"gpus": 16}, ["Ask for 8 GPUs"]),
        ({}, {"memory": "2Ti"}, ["Ask for 1Ti memory"]),
        (
            {"taints": [TAINT]},
            {"gpus": 16, "cpu": "100"},
            ["Tolerate the taint pool=x:NoSchedule", "Ask for 8 GPUs", "Ask for 96 cpu"],
        ),
    ],
)
async def test_what_bars_a_pod_from_the_nodes_is_lifted(ask, of_node, of_pod, remedy):
    world = World(manifests.node("n1", **of_node), manifests.pod("a", **of_pod))
    world.settle()

    assert remedies(await ask(world.sim, "default/a")) == [remedy]


@pytest.mark.parametrize(("wanted", "offered"), [("y", [["Add 1 node like n1"]]), ("yz", [])])
async def test_a_new_node_would_have_the_attach_limit_of_its_like(ask, wanted, offered):
    world = World(manifests.node("n1"), csi_node("n1", 1), *(o for n in "xyz" for o in csi_disk(n)))
    world.add(manifests.pod("resident", nodeName="n1", volumes=mounts("x")))
    world.add(manifests.pod("a", volumes=mounts(*wanted)))
    world.settle()

    assert remedies(await ask(world.sim, "default/a")) == offered


async def test_a_limit_is_raised_far_enough_for_the_jobs_ahead_too(ask):
    queues = sharing.queue("top", limit=3), sharing.queue("q", "top", limit=1)
    world = World(manifests.node("n1"), *queues)
    world.job("first", "q", pending(gpus=2))
    world.job("second", "q", pending(gpus=2))
    world.settle()

    found = await ask(world.sim, "default/second")

    line = found.waiting.line
    assert (line.position, line.length, line.ahead) == (2, 2, ("default/first",))
    assert (found.waiting.reason, found.waiting.nodes.fitting) == ("OverLimit", 1)
    assert remedies(found) == [
        [
            'Raise the gpu limit of queue "q" from 1 to 4, '
            'and the gpu limit of queue "top" from 3 to 4'
        ],
        ["Ask for 1 GPU"],
    ]


async def test_a_quota_is_a_remedy_with_the_evictions_that_it_would_bring(ask):
    world = World(
        manifests.node("n1", 2), sharing.queue("a", quota=1), sharing.queue("b", weight=0)
    )
    world.job("hog", "a", running("n1", 2))
    world.job("new", "b", pending())
    world.settle()

    remedy = (await ask(world.sim, "default/new-0")).waiting.remedies[0]

    assert remedy.changes[0].message == 'Raise the gpu quota of queue "b" from 0 to 1'
    assert (remedy.node, remedy.evicts) == ("n1", ("default/hog-1",))


async def test_a_quota_that_would_free_nothing_is_not_offered(ask):
    world = World(manifests.node("n1", 2), sharing.queue("a", quota=2), sharing.queue("b"))
    world.job("owner", "a", running("n1", 2))
    world.job("new", "b", pending())
    world.settle()

    found = await ask(world.sim, "default/new-0")

    assert [change.kind for change in found.waiting.tried] == ["raise_quota"]
    assert remedies(found) == [["Add 1 node like n1"]]


@pytest.mark.parametrize(
    ("queue", "job", "kinds"),
    [
        ("missing", {}, ["create_queue"]),
        ("q", {"priority": 100}, ["raise_quota", "preemptible"]),
        ("q", {"minimum": 3}, ["add_pods", "lower_minimum"]),
    ],
)
async def test_a_jobs_own_standing_is_changed(ask, queue, job, kinds):
    world = World(manifests.node("n1"), sharing.queue("q"))
    world.job("j", queue, pending(2), **job)
    world.settle()

    found = await ask(world.sim, "default/j")

    assert [remedy.changes[0].kind for remedy in found.waiting.remedies] == kinds


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ({"paused": True}, 'Resume queue "top"'),
        ({"namespaces": ["other"]}, 'Admit namespace "default" to queue "top"'),
        ({"models": {"*": {"limit": 0}}}, 'Raise the "*" gpu limit from 0 to 1 in the policy of'),
        ({"resources": {"cpu": {"limit": "500m"}}}, "Raise the cpu limit from 500m to 1"),
        ({"budget": {"gpuHours": 0, "per": "day"}}, "which lets it borrow and be evicted"),
    ],
)
async def test_what_a_policy_refuses_has_a_remedy(ask, spec, remedy):
    queues = sharing.queue("top", quota=8), sharing.queue("q", "top", quota=8)
    world = World(manifests.node("n1"), *queues, sharing.queue_policy("top", **spec))
    world.job("j", "q", pending(), priority=100)
    world.settle()

    assert remedy in remedies(await ask(world.sim, "default/j-0"))[0][0]


async def test_a_gang_may_fit_without_its_topology_rule_or_with_a_larger_domain(ask):
    nodes = (manifests.node(name, 1, labels={"rack": name}) for name in ("n1", "n2"))
    world = World(*nodes, sharing.topology("t", "rack"))
    rule = {"topology": "t", "requiredTopologyLevel": "rack"}
    world.job("g", None, pending(2), minimum=2, topologyConstraint=rule)
    world.settle()

    assert remedies(await ask(world.sim, "default/g")) == [
        ["Drop the topology rule"],
        ["Add 1 node like n1"],
    ]


async def test_a_higher_priority_class_is_tried(ask):
    world = World(manifests.node("n1", 1), sharing.priority_class("urgent", 80))
    world.add(STATEFUL_SET)
    world.job("old", None, running("n1"))
    world.job("new", None, pending())
    world.settle()

    (change,) = (await ask(world.sim, "default/new")).waiting.remedies[0].changes

    assert change.message == "Run it with priorityClassName: urgent, for priority 80"
    assert (change.how, change.command) == ('Change the pod template of StatefulSet "new"', None)


def owned(name, by, **spec):
    made = manifests.pod(name, labels={"kai.scheduler/queue": "q"}, **spec)
    made["metadata"]["ownerReferences"] = [owner("Job", by, "batch/v1")]
    return made


def plain_job(name):
    made = job(name, 2)
    made["metadata"]["uid"] = name
    return made


@pytest.mark.parametrize("queues", [[], [sharing.queue("q", quota=8)]], ids=["plain", "queues"])
@pytest.mark.parametrize(("of_running", "evicted"), [("other", ["default/old"]), ("sweep", [])])
async def test_no_remedy_evicts_a_pod_of_the_same_workload(ask, queues, of_running, evicted):
    world = World(manifests.node("n1", 1), sharing.priority_class("urgent", 80), *queues)
    world.add(plain_job("sweep"), plain_job("other"))
    world.add(owned("old", of_running, nodeName="n1"), owned("new", "sweep"))
    world.settle()

    found = await ask(world.sim, "default/new")

    assert [key for remedy in found.waiting.remedies for key in remedy.evicts] == evicted


async def test_a_jobs_pods_change_only_by_submitting_it_again(ask):
    world = World(manifests.node("n1"), plain_job("sweep"), owned("new", "sweep", gpus=16))
    world.settle()

    (change,) = (await ask(world.sim, "default/new")).waiting.remedies[0].changes

    assert change.how == 'Delete Job "sweep", and submit it again with this change'


async def test_a_gang_that_lacks_pods_has_a_next_step_in_a_full_cluster_too(ask):
    world = World(manifests.node("n1", 1), sharing.queue("q"))
    world.job("old", "q", running("n1"))
    world.job("gang", "q", pending(gpus=16), minimum=3)
    world.settle()

    waiting = (await ask(world.sim, "default/gang")).waiting

    assert [step.message for step in waiting.next_steps] == [
        "Create the 2 pods that its gang lacks"
    ]


async def test_a_job_far_back_in_line_is_told_how_to_move_up(ask):
    world = World(manifests.node("n1", 1), sharing.queue("q", quota=1))
    world.add(sharing.priority_class("urgent", 80))
    world.job("serving", "q", running("n1"), priority=100)
    for n in range(5):
        world.job(f"j{n}", "q", pending())
    world.settle()

    waiting = (await ask(world.sim, "default/j4")).waiting

    assert waiting.line.position == 5
    assert [each.changes[0].message for each in waiting.remedies] == ["Add 5 nodes like n1"]
    assert waiting.next_steps[0].message == (
        'Set spec.priorityClassName of PodGroup "j4" to urgent, for priority 80: '
        "it is then number 1 in its queue"
    )


async def test_a_name_stays_one_word_in_a_command(ask):
    world = World(manifests.node("n1"), sharing.queue("q"))
    world.job("j", "it's; $(gone)", pending())
    world.settle()

    command = (await ask(world.sim, "default/j")).waiting.remedies[0].changes[0].command

    printing, _, applying = command.rpartition(" | ")
    assert json.loads(shlex.split(printing)[2])["metadata"] == {"name": "it's; $(gone)"}
    assert (len(shlex.split(printing)), applying) == (3, "kubectl create -f -")


@pytest.mark.parametrize(
    ("objects", "remedy"),
    [
        ((node("n1"), pod("a", milli=700), pod("b", milli=500)), "Ask for 0.3 of each GPU"),
        ((shared("n1", "hami"), share("b", "hami", 20_000)), "Ask for 16384 MiB of each GPU"),
        (
            (shared("n1", "hami", 1), share("a", "hami", cores=60), share("b", "hami", cores=60)),
            "Ask for 40% of each GPU's cores",
        ),
    ],
)
async def test_a_share_is_cut_down_to_what_is_free(ask, objects, remedy):
    sim = cluster(*objects)
    sim.schedule()

    assert remedies(await ask(sim, "ns/b"))[0] == [remedy]


async def test_a_search_that_stops_early_says_so(ask, monkeypatch):
    monkeypatch.setattr("headrace.history.explain.pending.MAX_TRIALS", 1)
    world = World(manifests.node("n1", taints=[TAINT]), manifests.pod("a", gpus=16))

    waiting = (await ask(world.sim, "default/a")).waiting

    assert (waiting.remedies, waiting.search_cut_short) == ((), True)


async def test_no_remedy_is_made_up(ask):
    sim = cluster(node("n1"), share("a", "hami"))
    sim.schedule()

    waiting = (await ask(sim, "ns/a")).waiting

    assert waiting.message.startswith("0/1 nodes fit: 1 without HAMi. ")
    assert waiting.remedies == ()


async def test_a_pod_that_only_awaits_the_allocator_is_told_so(ask):
    sim = cluster(node("n1"), pod("a"))
    assert (await ask(sim, "ns/a")).waiting.message.endswith("next decision gives it n1")

    sim.publish([WatchLost(kind="Node", cause="reset")])
    assert (await ask(sim, "ns/a")).waiting.message.endswith("a watch is lost")


async def test_a_pod_that_was_deleted_while_pending_is_explained_as_it_last_was(ask, capsys):
    sim = cluster(node("n1"), pod("a", gpus=2))
    sim.schedule()
    sim.create([pod("a", gpus=2, terminating=True)])
    sim.delete([pod("a")])

    found = await ask(sim, "ns/a")

    assert (found.pods[0].stage, found.waiting.basis_offset) == ("deleted", 4)
    assert remedies(found) == [["Ask for 1 GPU"]]
    print_explanation(found)
    said = capsys.readouterr().out
    assert "Deleted before it started: ns/a" in said
    assert "waiting" not in said.lower()
    assert await ask(sim, "NS/A") == found
