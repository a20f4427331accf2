"""WaitForFirstConsumer, with the real volume controller. The test plays the provisioner."""

import pytest

from testbed.controllers import controllers
from testbed.manifests import node, pod
from testbed.notices import events, node_of, told
from testbed.waiting import background, soon
from tests.core.placement import storage

SELECTED_NODE = "volume.kubernetes.io/selected-node"
CLAIM = "PersistentVolumeClaim"


@pytest.fixture(scope="module", autouse=True)
def volume_controller(plane):
    with controllers(plane, "persistentvolume-binder", "--pvclaimbinder-sync-period=1s"):
        yield


def manifest(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def create_consumer(api, provisioner):
    storage_class = manifest(
        "StorageClass",
        "late",
        apiVersion="storage.k8s.io/v1",
        provisioner=provisioner,
        volumeBindingMode="WaitForFirstConsumer",
    )
    spec = {
        "storageClassName": "late",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    train = pod("train", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    api.create(node("n1", gpus=1), node("n2", gpus=1), storage_class)
    api.create(manifest(CLAIM, "data", spec=spec), train)


def volume_on(node_name, **spec):
    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node_name]}
    spec |= {
        "storageClassName": "late",
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/mnt/disk"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [term]}]}},
    }
    return manifest("PersistentVolume", "disk", spec=spec)


def provision(api, node_name):
    uid = api.get(CLAIM, "data")["metadata"]["uid"]
    api.create(volume_on(node_name, claimRef={"namespace": "default", "name": "data", "uid": uid}))


def selected_node(api):
    return api.get(CLAIM, "data")["metadata"].get("annotations", {}).get(SELECTED_NODE)


async def test_a_pod_follows_a_static_volume(api, all_roles):
    create_consumer(api, "kubernetes.io/no-provisioner")
    async with background(all_roles()):
        await soon(lambda: told(api, "train", "2 with no volume to bind or provision"))

        api.create(volume_on("n2"))

        assert await soon(lambda: node_of(api, "train")) == "n2"
        assert api.get(CLAIM, "data")["spec"]["volumeName"] == "disk"


@pytest.mark.usefixtures("clock_a_day_ahead")
async def test_room_is_held_while_a_volume_is_provisioned_even_across_a_restart(api, all_roles):
    create_consumer(api, "example.com/disks")
    async with background(all_roles()):
        chosen = await soon(lambda: selected_node(api))

    api.create(pod("rival", nodeSelector={"kubernetes.io/hostname": chosen}))
    async with background(all_roles()):
        await soon(lambda: told(api, "rival", "insufficient GPUs"))
        assert node_of(api, "train") is None

        provision(api, chosen)

        assert await soon(lambda: node_of(api, "train")) == chosen


async def test_failed_provisioning_is_reported_and_tried_again(api, all_roles):
    create_consumer(api, "example.com/disks")

    def fail_until_reported():
        if selected_node(api):
            api.patch(CLAIM, "data", {"metadata": {"annotations": {SELECTED_NODE: None}}})
        return "provisioning failed" in "".join(events(api, "train", "FailedScheduling"))

    async with background(all_roles()):
        await soon(fail_until_reported)
        chosen = await soon(lambda: selected_node(api))

        provision(api, chosen)

        assert await soon(lambda: node_of(api, "train")) == chosen


async def test_a_pod_is_never_bound_out_of_its_volumes_reach(api, all_roles):
    create_consumer(api, "example.com/disks")
    async with background(all_roles()):
        (other,) = {"n1", "n2"} - {await soon(lambda: selected_node(api))}

        provision(api, other)

        assert await soon(lambda: node_of(api, "train")) == other


async def test_a_pod_waits_for_storage_capacity_and_then_for_an_attachment(api, all_roles):
    create_consumer(api, storage.DRIVER)
    left, lingering = storage.csi_disk("left")[0], storage.attachment("left", "n2")
    api.create(storage.csi_driver(), storage.csi_node("n2", 1), left, lingering)
    async with background(all_roles()):
        await soon(lambda: told(api, "train", "2 with insufficient storage capacity"))

        topology = {"matchLabels": {"kubernetes.io/hostname": "n2"}}
        api.create(storage.capacity("pool", topology, "1Ti", storageClassName="late"))
        await soon(lambda: told(api, "train", "1 with insufficient volume attachments"))

        api.delete("VolumeAttachment", lingering["metadata"]["name"])
        assert await soon(lambda: selected_node(api)) == "n2"
