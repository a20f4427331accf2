"""Random storage classes, volumes and claims, as the volume controller would have left them."""

from tests.differential import random_nodes
from tests.differential.random_nodes import BETA_ZONE, HOSTNAME, LABELS, REGION, ZONE

NAMESPACE = "red"
BOUND_CLAIMS = [f"bound-{index}" for index in range(10)]
WAITING_CLAIMS = [f"waiting-{index}" for index in range(14)]
FAULTY_CLAIMS = ["missing", "immediate", "classless", "leaving", "lost", "orphaned"]
DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}

_STATIC_VOLUMES = 16
_ACCESS_MODES = ("ReadWriteOnce", "ReadWriteMany")
_MEDIA = ("fast", "slow")


def storage(dice):
    objects = [
        _storage_class("local", "kubernetes.io/no-provisioner"),
        _storage_class("anywhere", "example.com/disk"),
        _storage_class("zonal", "example.com/disk", allowedTopologies=_topologies(dice)),
        _storage_class("eager", "example.com/disk", volumeBindingMode="Immediate"),
    ]
    for name in BOUND_CLAIMS:
        objects += _bound_pair(dice, name)
    objects += [_waiting_claim(dice, name) for name in WAITING_CLAIMS]
    # Between volumes of one size kube-scheduler chooses by the order of a Go map.
    sizes = dice.sample(range(1, 2 * _STATIC_VOLUMES), _STATIC_VOLUMES)
    reserved_for = dice.sample(WAITING_CLAIMS, 2)
    for size in sizes:
        objects.append(_static_volume(dice, size, reserved_for.pop() if reserved_for else None))
    return objects + _faulty_claims(dice)


def _storage_class(name, provisioner, **fields):
    return {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": name},
        "provisioner": provisioner,
        "volumeBindingMode": "WaitForFirstConsumer",
        **fields,
    }


def _topologies(dice):
    # The API server refuses two equal terms, so each starts from a key of its own.
    return [
        {
            "matchLabelExpressions": [
                {"key": key, "values": dice.some(LABELS[key])}
                for key in ([first, REGION] if dice.chance(0.3) else [first])
            ]
        }
        for first in dice.some((ZONE, "rack"))
    ]


def _claim(name, storage_class, size=1, **spec):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": f"{size}Gi"}},
            **spec,
        },
    }


def _volume(name, storage_class, size, phase, **spec):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": f"{size * 1024}Mi"},
            "csi": {"driver": "disk.example.com", "volumeHandle": name},
            **spec,
        },
        "status": {"phase": phase},
    }


def _bound_claim(name, phase="Bound", **spec):
    claim = _claim(name, "eager", volumeName=f"for-{name}", **spec)
    claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    return claim | {"status": {"phase": phase}}


def _bound_pair(dice, name):
    modes = ["ReadWriteOncePod" if dice.chance(0.3) else "ReadWriteMany"]
    owner = {"namespace": NAMESPACE, "name": name}
    volume = _volume(f"for-{name}", "eager", 1, "Bound", accessModes=modes, claimRef=owner)
    if dice.chance(0.5):
        volume["spec"]["nodeAffinity"] = {"required": random_nodes.selector_terms(dice)}
    places = {ZONE: LABELS[ZONE], BETA_ZONE: LABELS[ZONE], REGION: LABELS[REGION]}
    volume["metadata"]["labels"] = dice.fields(
        0.25, **{key: "__".join(dice.some(values)) for key, values in places.items()}
    )
    return [volume, _bound_claim(name, accessModes=modes)]


def _waiting_claim(dice, name):
    claim = _claim(
        name,
        dice.pick("local", "local", "local", "zonal", "zonal", "anywhere"),
        dice.pick(1, 4, 4, 12),
        accessModes=dice.some(_ACCESS_MODES, most=dice.pick(1, 1, 2)),
        **dice.fields(0.1, volumeMode="Block"),
        **dice.fields(0.25, selector={"matchLabels": {"medium": dice.choice(_MEDIA)}}),
    )
    if dice.chance(0.15):
        chosen = dice.choice(random_nodes.NAMES)
        claim["metadata"]["annotations"] = {"volume.kubernetes.io/selected-node": chosen}
    return claim


def _static_volume(dice, size, reserved_for):
    volume = _volume(
        f"static-{size}",
        dice.pick("local", "local", "local", "zonal"),
        size,
        "Available" if dice.chance(0.9) else "Released",
        accessModes=dice.some(_ACCESS_MODES, least=dice.pick(1, 2)),
        **dice.fields(0.1, volumeMode="Block"),
    )
    volume["metadata"]["labels"] = {
        "medium": dice.choice(_MEDIA),
        **dice.fields(0.2, **{ZONE: dice.choice(LABELS[ZONE])}),
    }
    if dice.chance(0.08):
        volume["metadata"] |= DELETED
    if reserved_for:
        volume["spec"]["claimRef"] = {"namespace": NAMESPACE, "name": reserved_for}
    if dice.chance(0.3):
        required = random_nodes.selector_terms(dice)
    else:
        hosts = {"key": HOSTNAME, "operator": "In", "values": dice.some(random_nodes.NAMES, most=4)}
        required = {"nodeSelectorTerms": [{"matchExpressions": [hosts]}]}
    volume["spec"]["nodeAffinity"] = {"required": required}
    return volume


def _faulty_claims(dice):
    leaving = _claim("leaving", "anywhere")
    leaving["metadata"] |= DELETED
    return [
        leaving,
        _claim("immediate", "eager"),
        _claim("classless", dice.pick("", "unknown")),
        _bound_claim("lost", phase="Lost"),
        _bound_claim("orphaned"),
    ]
