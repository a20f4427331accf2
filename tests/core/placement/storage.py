"""Builders of storage classes, volumes and claims."""

from tests.core.placement.cluster import HOSTNAME, node_term

DRIVER = "disk.example.com"
STORAGE = "storage.k8s.io/v1"


def storage_class(provisioner="kubernetes.io/no-provisioner", mode="WaitForFirstConsumer"):
    return {
        "apiVersion": STORAGE,
        "kind": "StorageClass",
        "metadata": {"name": "disks"},
        "provisioner": provisioner,
        "volumeBindingMode": mode,
    }


def volume(name, *nodes, size="1Gi", labels=None):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "storageClassName": "disks",
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": size},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [node_term(HOSTNAME, *nodes)]}},
        },
        "status": {"phase": "Available"},
    }


def claim(name, metadata=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {
            "storageClassName": "disks",
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
            **spec,
        },
    }


def bound_claim(name, volume_name, **spec):
    completed = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    return claim(name, completed, volumeName=volume_name, **spec)


def mounts(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]


def csi_disk(name, handle=None):
    """A volume that any node can reach, and the claim of the same name that is bound to it."""
    made = volume(name) | {"status": {"phase": "Bound"}}
    del made["spec"]["nodeAffinity"]
    made["spec"]["csi"] = {"driver": DRIVER, "volumeHandle": handle or name}
    made["spec"]["claimRef"] = {"namespace": "default", "name": name}
    return [made, bound_claim(name, name)]


def csi_node(name, count, driver=DRIVER):
    limit = {} if count is None else {"allocatable": {"count": count}}
    return _object("CSINode", name, spec={"drivers": [{"name": driver, "nodeID": name, **limit}]})


def csi_driver(publishes=True, name=DRIVER):
    return _object("CSIDriver", name, spec={"storageCapacity": publishes})


def capacity(name, topology, size, **fields):
    stated = {"storageClassName": "disks", "nodeTopology": topology, "capacity": size} | fields
    return _object("CSIStorageCapacity", name, **{k: v for k, v in stated.items() if v is not None})


def attachment(volume_name, node, driver=DRIVER):
    spec = {"attacher": driver, "nodeName": node, "source": {"persistentVolumeName": volume_name}}
    return _object("VolumeAttachment", f"{volume_name}-on-{node}", spec=spec)


def _object(kind, name, **fields):
    return {"apiVersion": STORAGE, "kind": kind, "metadata": {"name": name}, **fields}
