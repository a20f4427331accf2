"""Builders of storage classes, volumes and claims."""

from tests.core.placement.cluster import HOSTNAME, node_term


def storage_class(provisioner="kubernetes.io/no-provisioner", mode="WaitForFirstConsumer"):
    return {
        "kind": "StorageClass",
        "metadata": {"name": "disks"},
        "provisioner": provisioner,
        "volumeBindingMode": mode,
    }


def volume(name, *nodes, size="1Gi", labels=None):
    return {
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
