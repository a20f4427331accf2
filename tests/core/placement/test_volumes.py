"""Which volumes claims get, above all when pods in one cycle want the same ones."""

import pytest

from testbed.manifests import node, pod
from tests.core.placement.cluster import Cluster
from tests.core.placement.storage import bound_claim, claim, mounts, storage_class, volume


def two_nodes(*objects):
    """Under `spread`, a second pod would rather have the other node."""
    return Cluster(node("a"), node("b"), *objects, placement="spread")


def users(*claims):
    return [pod(f"p{index}", volumes=mounts(name)) for index, name in enumerate(claims)]


def bindings(cluster, name):
    held = cluster.simulation.state.pods[f"default/{name}"].volumes
    return {binding.claim: binding.volume for binding in held}


def test_one_static_volume_goes_to_one_of_two_claims():
    cluster = two_nodes(storage_class(), volume("only", "a", "b"), claim("x"), claim("y"))

    assert cluster.place(*users("x", "y")) == ["a", None]
    assert bindings(cluster, "p0") == {"x": "only"}


def test_claims_take_the_smallest_volume_that_is_left():
    volumes = volume("large", "a", size="9Gi"), volume("small", "a", size="2Gi")
    cluster = two_nodes(storage_class(), *volumes, claim("x"), claim("y"))

    assert cluster.place(*users("x", "y")) == ["a", "a"]
    assert bindings(cluster, "p0") | bindings(cluster, "p1") == {"x": "small", "y": "large"}


def test_pods_that_share_an_unbound_claim_follow_its_static_volume():
    cluster = two_nodes(storage_class(), volume("on-a", "a"), volume("on-b", "b"), claim("x"))

    assert cluster.place(*users("x", "x")) == ["a", "a"]
    assert bindings(cluster, "p0") == bindings(cluster, "p1") == {"x": "on-a"}


def test_pods_that_share_a_claim_to_be_provisioned_share_its_node():
    cluster = two_nodes(storage_class("example.com/disk"), claim("x"), claim("y"))

    assert cluster.place(*users("x", "x", "y")) == ["a", "a", "b"]
    assert bindings(cluster, "p1") == {"x": None}


def test_read_write_once_pod_claim_passes_from_one_pod_to_the_next():
    exclusive = bound_claim("x", "disk", accessModes=["ReadWriteOncePod"])
    cluster = two_nodes(volume("disk", "a", "b"), exclusive)
    first, second = users("x", "x")
    assert cluster.place(first, second) == ["a", None]

    cluster.delete(first)

    assert cluster.place(second) == ["a"]


@pytest.mark.parametrize(("order", "chosen"), [(("picky", "easy"), "a"), (("easy", "picky"), None)])
def test_claims_of_one_size_choose_in_the_order_of_the_pods_volumes(order, chosen):
    fast = {"medium": "fast"}
    cluster = two_nodes(
        storage_class(),
        volume("fast", "a", labels=fast),
        volume("slow", "a", size="2Gi"),
        claim("picky", selector={"matchLabels": fast}),
        claim("easy"),
    )

    assert cluster.place(pod("p", volumes=mounts(*order))) == [chosen]


@pytest.mark.parametrize(("owner", "chosen"), [("uid-p", "a"), ("uid-of-a-namesake", None)])
def test_ephemeral_volume_needs_a_claim_made_for_this_very_pod(owner, chosen):
    made = claim("p-tmp", {"ownerReferences": [{"uid": owner, "controller": True}]})
    cluster = two_nodes(storage_class("example.com/disk"), made)

    assert cluster.place(pod("p", volumes=[{"name": "tmp", "ephemeral": {}}])) == [chosen]
