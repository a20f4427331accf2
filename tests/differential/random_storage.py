"""Random storage classes, volumes and claims, as the volume controller would have left them."""

from headrace.kube.objects.csi import MIGRATED_TO
from tests.core.placement.storage import DRIVER, attachment, capacity, csi_driver, csi_node
from tests.differential import random_nodes
from tests.differential.random_nodes import BETA_ZONE, HOSTNAME, LABELS, REGION, ZONE

NAMESPACE = "red"
BOUND_CLAIMS = [f"bound-{index}" for index in range(10)]
WAITING_CLAIMS = [f"waiting-{index}" for index in range(14)]
FAULTY_CLAIMS = ["missing", "immediate", "classless", "leaving", "lost", "orphaned"]
DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}

_STATIC_VOLUMES = 16
# Each in-tree source with the field that names its disk, and the driver that has taken it over.
_IN_TREE = {
    "awsElasticBlockStore": ("volumeID", "ebs.csi.aws.com"),
    "azureDisk": ("diskURI", "disk.csi.azure.com"),
    "cinder": ("volumeID", "cinder.csi.openstack.org"),
    "gcePersistentDisk": ("pdName", "pd.csi.storage.gke.io"),
    "portworxVolume": ("volumeID", "pxd.portworx.com"),
}
# As a kubelet writes it. Without it kube-scheduler 1.34 counts no Portworx disk.
_MIGRATED = {"storage.alpha.kubernetes.io/migrated-plugins": ",".join(MIGRATED_TO)}
_ACCESS_MODES = ("ReadWriteOnce", "ReadWriteMany")
_MEDIA = ("fast", "slow")


def storage(dice):
    objects = [
        _storage_class("local", "kubernetes.io/no-provisioner"),
        _storage_class("anywhere", dice.pick(DRIVER, DRIVER, "kubernetes.io/aws-ebs")),
        _storage_class("zonal", DRIVER, allowedTopologies=_topologies(dice)),
        _storage_class("eager", DRIVER, volumeBindingMode="Immediate"),
    ]
    for name in BOUND_CLAIMS:
        objects += _bound_pair(dice, name)
    objects += [_waiting_claim(dice, name) for name in WAITING_CLAIMS]
    # Between volumes of one size kube-scheduler chooses by the order of a Go map.
    sizes = dice.sample(range(1, 2 * _STATIC_VOLUMES), _STATIC_VOLUMES)
    reserved_for = dice.sample(WAITING_CLAIMS, 2)
    for size in sizes:
        objects.append(_static_volume(dice, size, reserved_for.pop() if reserved_for else None))
    return objects + _faulty_claims(dice) + _csi_objects(dice)


def inline_disk(dice):
    """One of so few that pods often name the same."""
    source, name = dice.choice([*_IN_TREE, "iscsi", "rbd"]), dice.pick("vol-1", "vol-2")
    if source == "iscsi":
        disk = {"targetPortal": "portal", "iqn": f"iqn.2001-04.com.example:{name}", "lun": 0}
    elif source == "rbd":
        disk = {"monitors": dice.some(("m1", "m2", "m3")), "image": name}
        disk |= dice.fields(0.3, pool=dice.pick("rbd", "other"))
    else:
        disk = _in_tree(source, name)
    return {source: disk | dice.fields(0.4, readOnly=True)}


def _in_tree(source, name):
    if source == "azureDisk":
        uri = f"/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/{name}"
        return {"diskName": name, "diskURI": uri, "kind": "Managed"}
    return {_IN_TREE[source][0]: name}


def _csi_objects(dice):
    objects = [csi_driver(dice.chance(0.8))]
    for name in random_nodes.NAMES:
        if dice.chance(0.85):
            made = csi_node(name, dice.pick(None, 0, 1, 1, 2, 2, 3))
            for _, driver in dice.some(_IN_TREE.values(), least=0, most=4):
                made["spec"]["drivers"] += csi_node(name, dice.pick(0, 1), driver)["spec"][
                    "drivers"
                ]
            made["metadata"]["annotations"] = _MIGRATED
            objects.append(made)
        if dice.chance(0.4):
            objects.append(attachment(f"for-{dice.choice([*BOUND_CLAIMS, 'lost'])}", name))
    return objects + [_capacity(dice, f"capacity-{index}") for index in range(10)]


def _capacity(dice, name):
    labels = {key: dice.choice(LABELS[key]) for key in dice.some((ZONE, REGION, "rack"))}
    zones = {"key": ZONE, "operator": dice.pick("In", "NotIn"), "values": dice.some(LABELS[ZONE])}
    host = {HOSTNAME: dice.choice(random_nodes.NAMES)}
    topologies = {"matchLabels": labels}, {"matchLabels": host}, {"matchExpressions": [zones]}
    made = capacity(
        name,
        dice.pick(*topologies, *topologies, {}, None),
        dice.pick(None, "1Gi", "4Gi", "4095Mi", "1Ti"),
        storageClassName=dice.pick("zonal", "zonal", "anywhere"),
        **dice.fields(0.3, maximumVolumeSize=dice.pick("0", "4Gi", "12Gi")),
    )
    made["metadata"]["namespace"] = NAMESPACE
    return made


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
            "csi": {"driver": DRIVER, "volumeHandle": name},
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
    if dice.chance(0.2):
        source = dice.choice(list(_IN_TREE))
        del volume["spec"]["csi"]
        volume["spec"][source] = _in_tree(source, f"vol-{name}")
        return [volume, _bound_claim(name, accessModes=modes)]
    if dice.chance(0.2):
        volume["spec"]["csi"]["volumeHandle"] = "shared"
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
