from itertools import product

import pytest

from headrace_schemas import NodeTerm, Requirement, VolumeClaim
from tests.kube.objects.raw import expression, read

ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"
BETA_ZONE = "failure-domain.beta.kubernetes.io/zone"
IN_ZONE_A = (Requirement(key="zone", operator="In", values=("a",)),)


def holds(requirement, labels):
    if requirement.operator == "DoesNotExist":
        return requirement.key not in labels
    return labels.get(requirement.key) in requirement.values


def test_claim_with_every_field():
    metadata = {
        "annotations": {
            "volume.beta.kubernetes.io/storage-class": "old",
            "volume.kubernetes.io/selected-node": "n1",
        },
        "ownerReferences": [{"uid": "other"}, {"uid": "pod", "controller": True}],
    }
    spec = {
        "storageClassName": "new",
        "volumeAttributesClassName": "gold",
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Block",
        "resources": {"requests": {"storage": "1Ki"}},
        "selector": {"matchLabels": {"zone": "a"}},
    }

    claim, _ = read("VolumeClaim", metadata, spec=spec, status={"phase": "Lost"})

    assert claim == VolumeClaim(
        namespace="team",
        name="x",
        uid="u",
        storage_class="old",
        attributes_class="gold",
        size_bytes=1024,
        access_modes=("ReadWriteOnce",),
        volume_mode="Block",
        selector=IN_ZONE_A,
        lost=True,
        selected_node="n1",
        owner_uid="pod",
    )


@pytest.mark.parametrize(("named", "completed"), list(product([False, True], repeat=2)))
def test_claim_is_bound_once_it_names_a_volume_and_is_marked_complete(named, completed):
    annotations = {"pv.kubernetes.io/bind-completed": "yes"} if completed else {}

    claim, _ = read("VolumeClaim", {"annotations": annotations}, spec={"volumeName": "v" * named})

    assert claim.bound is (named and completed)


def test_volume_affinity_disregards_fields_as_kube_scheduler_does():
    fields = {"matchFields": [expression("metadata.name", "In", "n1")]}
    terms = [{}, fields, fields | {"matchExpressions": [expression("zone", "In", "a")]}]

    volume, _ = read("Volume", spec={"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})

    assert volume.affinity == (NodeTerm(), NodeTerm(labels=IN_ZONE_A))


def test_volume_kept_for_a_claim():
    spec = {"claimRef": {"namespace": "team", "name": "data"}, "capacity": {"storage": "1k"}}

    volume, _ = read("Volume", spec=spec, status={"phase": "Available"})

    assert (volume.claim, volume.claim_uid, volume.affinity) == ("team/data", None, None)
    assert (volume.available, volume.size_bytes) == (True, 1000)


@pytest.mark.parametrize(
    ("volume_labels", "node_labels", "passes"),
    [
        ({ZONE: "a__b"}, {ZONE: "b"}, True),
        ({ZONE: "a__b"}, {ZONE: "c"}, False),
        ({ZONE: "a"}, {}, True),
        ({ZONE: "a"}, {REGION: "r"}, False),
        ({ZONE: "a"}, {BETA_ZONE: "a"}, False),
        ({BETA_ZONE: "a"}, {ZONE: "a"}, True),
        ({BETA_ZONE: "a"}, {BETA_ZONE: "b", ZONE: "a"}, False),
        ({ZONE: "a", REGION: "r"}, {ZONE: "a", REGION: "s"}, False),
        ({ZONE: "a____b"}, {ZONE: "c"}, True),
    ],
)
def test_zone_labels(volume_labels, node_labels, passes):
    volume, _ = read("Volume", {"labels": volume_labels})

    assert passes is all(
        any(all(holds(each, node_labels) for each in term.labels) for term in selector)
        for selector in volume.zones
    )


def test_class_topologies_and_provisioner():
    topologies = [{}, {"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]

    zonal, _ = read("StorageClass", provisioner="csi", allowedTopologies=topologies)
    local, _ = read(
        "StorageClass",
        provisioner="kubernetes.io/no-provisioner",
        volumeBindingMode="WaitForFirstConsumer",
    )

    assert (zonal.provisions, zonal.waits_for_consumer) == (True, False)
    assert zonal.topologies == (NodeTerm(labels=IN_ZONE_A),)
    assert (local.provisions, local.waits_for_consumer, local.topologies) == (False, True, None)


def test_unreadable_storage_cannot_be_used():
    claim, problem = read("VolumeClaim", spec={"resources": {"requests": {"storage": "1TB"}}})
    volume, _ = read("Volume", spec={"capacity": {"storage": "1TB"}}, status={"phase": "Available"})
    storage_class, _ = read("StorageClass", provisioner="csi", allowedTopologies="zone")

    assert claim.problem == problem
    assert 'spec.resources.requests.storage is "1TB"' in problem
    assert (volume.available, volume.affinity) == (False, ())
    assert not storage_class.provisions
