"""CSI attach limits and storage capacity, and conflicts between inline disks."""

import pytest

from headrace.core import snapshot
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.core.state import DETACH_WAIT_MS
from testbed.manifests import node, pod
from tests.core.engine.world import World, as_if_large
from tests.core.placement.cluster import HOSTNAME, Cluster
from tests.core.placement.storage import (
    DRIVER,
    attachment,
    capacity,
    claim,
    csi_disk,
    csi_driver,
    csi_node,
    mounts,
    storage_class,
    volume,
)

EBS = "ebs.csi.aws.com"


def user(name, *claims, **spec):
    return pod(name, volumes=mounts(*claims), **spec)


def inline(name, spec=None, **source):
    return pod(name, volumes=[{"name": "disk", **source}], **(spec or {}))


def disks(*names):
    return [item for name in names for item in csi_disk(name)]


def told(cluster, name):
    return cluster.simulation.state.pods[f"default/{name}"].report.command.message


def test_pods_of_one_cycle_fill_each_node_to_its_attach_limit():
    cluster = Cluster(node("a"), node("b"), csi_node("a", 2), csi_node("b", 1), *disks(*"wxyz"))

    assert cluster.place(*(user(name, name) for name in "wxyz")) == ["a", "a", "b", None]
    assert told(cluster, "z").startswith(
        f"0/2 nodes fit: 2 with insufficient volume attachments of {DRIVER} "
        "(1 needed, at most 0 free)"
    )


def test_a_volume_counts_once_however_many_pods_and_claims_name_it():
    alias = csi_disk("alias", handle="x")
    cluster = Cluster(node("a"), csi_node("a", 1), *disks("x", "y"), *alias)

    pods = user("p0", "x"), user("p1", "x", "alias"), user("p2", "x", "y")
    assert cluster.place(*pods) == ["a", "a", None]


def test_a_node_past_its_limit_still_takes_pods_that_attach_nothing_more():
    resident = user("resident", "x", "y", nodeName="a", schedulerName="another")
    cluster = Cluster(node("a"), csi_node("a", 1), *disks("x", "y"), resident)

    assert cluster.place(user("sharer", "x"), pod("plain")) == ["a", "a"]


@pytest.mark.parametrize("limits", [[], [csi_node("a", None)], [csi_node("a", 0, "another")]])
def test_a_driver_with_no_count_has_no_limit(limits):
    assert Cluster(node("a"), *limits, *disks("x")).place(user("p", "x")) == ["a"]


def test_a_node_whose_limits_cannot_be_read_takes_no_csi_volume():
    cluster = Cluster(node("a"), csi_node("a", "many"), *disks("x"))

    assert cluster.place(user("p", "x"), pod("plain")) == [None, "a"]


@pytest.mark.parametrize(
    ("provisioner", "driver"), [(DRIVER, DRIVER), ("kubernetes.io/aws-ebs", EBS)]
)
def test_a_claim_that_is_yet_to_be_provisioned_counts(provisioner, driver):
    objects = storage_class(provisioner), csi_node("a", 1, driver), claim("x"), claim("y")

    assert Cluster(node("a"), *objects).place(user("p", "x"), user("q", "y")) == ["a", None]


def test_an_in_tree_disk_counts_against_the_driver_that_took_it_over():
    pods = [inline(name, awsElasticBlockStore={"volumeID": f"vol-{name}"}) for name in "pq"]

    assert Cluster(node("a"), csi_node("a", 1, EBS)).place(*pods) == ["a", None]


@pytest.mark.parametrize(
    ("change", "objects"),
    [
        ("create", [csi_node("a", 3)]),
        ("delete", [csi_node("a", 2)]),
        ("delete", [attachment("left", "a")]),
        ("delete", csi_disk("left")[:1]),
        ("delete", [*csi_disk("x")[1:], attachment("x", "a")]),
        ("create", csi_disk("x", handle="left")),
    ],
    ids=["raised", "no-limits", "detached", "volume-gone", "claim-gone", "same-handle"],
)
def test_a_waiting_pod_starts_as_soon_as_a_storage_object_lets_it(change, objects):
    there = user("resident", "x", nodeName="a"), attachment("x", "a"), attachment("left", "a")
    cluster = Cluster(node("a"), csi_node("a", 2), *disks("x", "y", "left"), *there)
    waiting = user("waiting", "y")
    assert cluster.place(waiting) == [None]

    getattr(cluster, change)(*objects)

    assert cluster.place(waiting) == ["a"]


@pytest.mark.parametrize(
    "change", [user("theirs", "y", nodeName="a"), csi_node("a", 0), attachment("y", "a")]
)
def test_a_bind_is_withdrawn_when_the_last_attachment_is_lost(change):
    cluster = Cluster(node("a"), csi_node("a", 1), *disks("x", "y"), user("ours", "x"))
    (bind,), state = cluster.simulation.reserve(), cluster.simulation.state
    assert Withdrawals(state).cause(state.pods[bind.pod], bind) is None

    cluster.create(change)

    cause = Withdrawals(state).cause(state.pods[bind.pod], bind)
    assert cause == f"the node a can no longer attach its volumes ({DRIVER})"


@pytest.fixture(params=["walked", "ranked"])
def preempting(request, monkeypatch):
    """GPUs abound. The urgent pod lacks only an attachment."""
    if request.param == "ranked":
        as_if_large(monkeypatch)
    world = World(node("a"), csi_node("a", 2), *disks("x", "y", "z"))
    world.add(user("low", "x", nodeName="a", priority=1), attachment("x", "a"))
    world.add(user("middle", "y", nodeName="a", priority=2), attachment("y", "a"))
    world.add(pod("diskless", nodeName="a"), user("urgent", "z", priority=9))
    world.sim.schedule()
    assert (world.evicted(), world.names("waiting")) == (["low"], ["urgent"])
    world.exit("low", recreate=False)
    world.tick(30)
    world.sim.schedule()
    return world


def test_a_preemptor_waits_for_its_victims_volume_to_be_detached(preempting):
    assert (preempting.evicted(), preempting.names("waiting")) == ([], ["urgent"])
    assert preempting.told("urgent").message == (
        "Nominated to a, until the volumes in its way have been detached"
    )

    preempting.remove(attachment("x", "a"))
    preempting.sim.schedule()

    assert preempting.names("bound") == ["diskless", "middle", "urgent"]


def test_a_volume_that_stays_attached_is_no_longer_waited_for(preempting):
    assert preempting.state.wake_ms == preempting.sim.now_ms - 30_000 + DETACH_WAIT_MS

    preempting.tick(DETACH_WAIT_MS / 1000 - 30)
    preempting.sim.schedule()

    assert preempting.evicted() == ["middle"]


def test_a_snapshot_keeps_the_wait_for_a_volume(preempting):
    preempting.state = snapshot.restore(snapshot.encode(preempting.state))
    preempting.sim.resume(preempting.state)

    preempting.sim.schedule()

    assert (preempting.evicted(), preempting.names("waiting")) == ([], ["urgent"])


def test_nobody_is_evicted_whose_volume_another_pod_would_keep_attached():
    world = World(node("a"), csi_node("a", 1), *disks("x", "z"), attachment("x", "a"))
    world.add(user("low", "x", nodeName="a"), user("high", "x", nodeName="a", priority=10))
    world.add(user("urgent", "z", priority=9))

    world.sim.schedule()

    assert (world.evicted(), world.names("pending")) == ([], ["urgent"])


def provisioning(*objects, publishes=True):
    wanted = claim("x", resources={"requests": {"storage": "10Gi"}})
    base = node("a"), node("b"), storage_class(DRIVER), csi_driver(publishes), wanted
    return Cluster(*base, *objects)


def on(name):
    return {"matchLabels": {HOSTNAME: name}}


NOT_A = {"matchExpressions": [{"key": HOSTNAME, "operator": "NotIn", "values": ["a"]}]}


@pytest.mark.parametrize(
    ("objects", "chosen"),
    [
        ([], None),
        ([capacity("1", on("a"), "9Gi"), capacity("2", on("b"), "10Gi")], "b"),
        ([capacity("1", on("b"), "10Gi"), capacity("2", on("b"), "1Gi")], "b"),
        ([capacity("1", on("b"), "6Gi"), capacity("2", on("b"), "6Gi")], None),
        ([capacity("1", NOT_A, "10Gi")], "b"),
        ([capacity("1", {}, "10Gi")], "a"),
        ([capacity("1", None, "10Gi")], None),
        ([capacity("1", {}, "1Ti", maximumVolumeSize="9Gi")], None),
        ([capacity("1", {}, "1Gi", maximumVolumeSize="10Gi")], "a"),
        ([capacity("1", {}, "1Ti", storageClassName="another")], None),
        ([volume("static", "b", size="10Gi")], "b"),
    ],
)
def test_a_volume_is_provisioned_only_where_its_driver_has_capacity(objects, chosen):
    assert provisioning(*objects).place(user("p", "x")) == [chosen]


def test_capacity_counts_only_for_a_driver_that_says_it_publishes_it():
    assert provisioning(publishes=False).place(user("p", "x")) == ["a"]


@pytest.mark.parametrize(
    "change", [capacity("1", on("b"), "1Ti"), node("c")], ids=["more-capacity", "another-node"]
)
def test_a_pod_that_lacks_storage_is_told_how_much_and_starts_once_it_is_there(change):
    cluster = provisioning(capacity("1", on("b"), "4Gi"), capacity("2", on("c"), "1Ti"))
    assert cluster.place(user("p", "x")) == [None]
    assert told(cluster, "p").startswith(
        "0/2 nodes fit: 2 with insufficient storage capacity for claim x "
        "(10Gi needed, at most 4Gi free)"
    )

    cluster.create(change)

    assert cluster.place(user("p", "x")) != [None]


READ = {"readOnly": True}
IMAGE = {"monitors": ["m1", "m2"], "image": "i"}


@pytest.mark.parametrize(
    ("source", "first", "second", "conflict"),
    [
        ("gcePersistentDisk", {"pdName": "d"}, {"pdName": "d", **READ}, True),
        ("gcePersistentDisk", {"pdName": "d", **READ}, {"pdName": "d"}, True),
        ("gcePersistentDisk", {"pdName": "d", **READ}, {"pdName": "d", **READ}, False),
        ("gcePersistentDisk", {"pdName": "d"}, {"pdName": "e"}, False),
        ("awsElasticBlockStore", {"volumeID": "v", **READ}, {"volumeID": "v", **READ}, True),
        ("iscsi", {"iqn": "q", "lun": 0}, {"iqn": "q", "lun": 1}, True),
        ("rbd", IMAGE, IMAGE | {"monitors": ["m2", "m3"], "pool": "rbd"}, True),
        ("rbd", IMAGE, IMAGE | {"monitors": ["m3"]}, False),
        ("rbd", IMAGE, IMAGE | {"pool": "another"}, False),
        ("cinder", {"volumeID": "v"}, {"volumeID": "v"}, False),
    ],
)
def test_pods_that_cannot_share_an_inline_disk_go_to_different_nodes(
    source, first, second, conflict
):
    pods = inline("p", **{source: first}), inline("q", **{source: second})

    assert Cluster(node("a"), node("b")).place(*pods) == ["a", "b" if conflict else "a"]


def test_only_the_pod_that_has_the_disk_is_evicted_for_it():
    disk = {"gcePersistentDisk": {"pdName": "d"}}
    world = World(node("a"), inline("has", {"nodeName": "a"}, **disk), pod("other", nodeName="a"))
    world.add(inline("urgent", {"priority": 9}, **disk), inline("equal", **disk))

    world.sim.schedule()

    assert world.evicted() == ["has"]
    assert world.told("equal").message.startswith(
        "0/1 nodes fit: 1 where another pod uses the disk d. "
    )
