import copy

import pytest

from headrace.kube.objects.affinity import PREFERRED, REQUIRED
from headrace.kube.objects.kinds import SOURCES
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from tests.kube.objects.raw import READERS, container, expression, read

SELECTOR = {"matchLabels": {"a": "b"}, "matchExpressions": [expression("c", "In", "d")]}
TERMS = {"nodeSelectorTerms": [SELECTOR]}
POD_TERM = {"topologyKey": "zone", "labelSelector": SELECTOR, "matchLabelKeys": ["app"]}
MOMENT = "2025-01-01T00:00:00Z"
PLACEMENT = {"kai.scheduler/topology": "t", "kai.scheduler/topology-required-placement": "rack"}
METADATA = {
    "labels": {
        "app": "web",
        "kai.scheduler/queue": "q",
        "kai.scheduler/preemptibility": "preemptible",
        "kai.scheduler/task-priority": "1",
    },
    "annotations": PLACEMENT
    | {
        "gpu-memory": "1",
        "pod-group-name": "g",
        "kai.scheduler/last-start-timestamp": MOMENT,
        "autoscaling.knative.dev/min-scale": "2",
    },
    "creationTimestamp": MOMENT,
    "ownerReferences": [
        {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "v", "controller": True}
    ],
}
IMAGE = {"monitors": ["m"], "image": "i"}
ROLES = {"Worker": {"replicas": 2}}
SPECS = {
    "Queue": {
        "priority": 1,
        "parentQueue": "p",
        "reclaimMinRuntime": "1m",
        "resources": {"gpu": {"quota": 1, "limit": 2.5, "overQuotaWeight": 1}},
    },
    "QueuePolicy": {
        "namespaces": ["a"],
        "namespaceSelector": SELECTOR,
        "paused": True,
        "models": {"*H100*": {"quota": 1, "limit": 2.5}},
        "resources": {"rdma/hca": {"limit": 8}},
        "budget": {"gpuHours": 10, "per": "week"},
        "order": "fifo",
    },
    "Reservation": {
        "start": "2026-06-05T09:00:00Z",
        "end": "2026-06-05T17:00:00Z",
        "nodeSelector": SELECTOR,
        "count": 2,
        "queues": ["a"],
    },
    "NextJob": {"job": "team/train"},
    "Topology": {"levels": [{"nodeLabel": "rack"}]},
    "DisruptionBudget": {"selector": SELECTOR, "minAvailable": 1},
    "Workload": {"podGroups": [{"name": "a", "policy": {"gang": {"minCount": 2}}}]},
    "PodGroup": {
        "schedulingPolicy": {"gang": {"minCount": 2}},
        "schedulingConstraints": {"topology": [{"key": "rack"}]},
        "disruptionMode": {"all": {}},
        "minSubGroup": 1,
        "stalenessGracePeriod": "-1s",
        "minMember": 2,
        "schedulingBackoff": 1,
        "subGroups": [{"name": "a", "minMember": 1, "topologyConstraint": {"topology": "t"}}],
        "minTaskMember": {"a": 2},
        "networkTopology": {"mode": "soft"},
    },
    "PyTorchJob": {"pytorchReplicaSpecs": ROLES, "elasticPolicy": {"minReplicas": 1}},
    "TFJob": {"tfReplicaSpecs": ROLES, "runPolicy": {"schedulingPolicy": {"minAvailable": 1}}},
    "XGBoostJob": {"xgbReplicaSpecs": ROLES},
    "JAXJob": {"jaxReplicaSpecs": ROLES},
    "PaddleJob": {"paddleReplicaSpecs": ROLES},
    "MXJob": {"mxReplicaSpecs": ROLES},
    "MPIJob": {"mpiReplicaSpecs": ROLES, "launcherCreationPolicy": "WaitForWorkersReady"},
    "RayCluster": {
        "workerGroupSpecs": [
            {
                "groupName": "g",
                "replicas": 1,
                "suspend": False,
                "template": {"metadata": {"annotations": PLACEMENT}},
            }
        ]
    },
    "JobSet": {"replicatedJobs": [{"name": "a", "template": {"spec": {"parallelism": 2}}}]},
    "LeaderWorkerSet": {"leaderWorkerTemplate": {"size": 2}, "startupPolicy": "LeaderReady"},
}
PLACEMENT_KINDS = ["Node", "Pod", "Namespace", "VolumeClaim", "Volume", "StorageClass"]
PLACEMENT_KINDS += ["CSINode", "CSIStorageCapacity"]
TOLERATION = {"key": "a", "operator": "Exists", "effect": "NoSchedule"}
CEL = [{"cel": {"expression": "true"}}]
REQUEST = {"deviceClassName": "c", "selectors": CEL, "count": 1, "tolerations": [TOLERATION]}
COUNTERS = {"counters": {"a": {"value": "1"}}}
POLICY = {"default": "1", "validValues": ["1"], "validRange": {"min": "1", "step": "1"}}
DEVICE = {
    "name": "a",
    "attributes": {"profile": {"string": "1g"}, "b": {"int": 1}, "c": {"bool": True}},
    "capacity": {"memory": {"value": "1Gi", "requestPolicy": POLICY}},
    "consumesCounters": [{"counterSet": "s"} | COUNTERS],
    "taints": [TOLERATION],
}
RESULT = {"driver": "d", "pool": "p", "device": "a", "shareID": "s", "bindingConditions": ["c"]}
DRA_SAMPLES = {
    "DeviceClass": {"spec": {"selectors": CEL, "config": [{}], "extendedResourceName": "a/b"}},
    "DeviceTaintRule": {"spec": {"deviceSelector": {"selectors": CEL}, "taint": TOLERATION}},
    "ResourceSlice": {
        "spec": {
            "driver": "gpu.example.com",
            "pool": {"name": "p", "generation": 1, "resourceSliceCount": 1},
            "nodeSelector": TERMS,
            "sharedCounters": [{"name": "s"} | COUNTERS],
            "devices": [DEVICE],
        }
    },
    "ResourceClaim": {
        "spec": {
            "devices": {
                "requests": [{"name": "r", "firstAvailable": [{"name": "s"} | REQUEST]}],
                "constraints": [{"requests": ["r/s"], "matchAttribute": "a/b"}],
            }
        },
        "status": {
            "allocation": {"devices": {"results": [RESULT]}, "nodeSelector": TERMS},
            "reservedFor": [{"uid": "u"}],
            "devices": [RESULT | {"conditions": [{"type": "c", "status": "True"}]}],
        },
    },
}
NEVER_LARGE = ["CSIDriver", "VolumeAttachment"]
# Each reader takes its own fields from this and passes over the rest.
PLACEMENT_KINDS_AT_ONCE = {
    "metadata": METADATA,
    "spec": {
        "priority": 1,
        "resourceClaims": [{"name": "a", "resourceClaimTemplateName": "t"}],
        "containers": [container({"cpu": "1", "nvidia.com/gpu": 1}, ports=[{"hostPort": 80}])],
        "affinity": {
            "nodeAffinity": {REQUIRED: TERMS},
            "podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": POD_TERM}]},
        },
        "topologySpreadConstraints": [POD_TERM | {"maxSkew": 1}],
        "tolerations": [{"key": "a", "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}, "rbd": IMAGE}],
        "csi": {"driver": "d", "volumeHandle": "h"},
        "drivers": [{"name": "d", "allocatable": {"count": 1}}],
        "storageCapacity": True,
        "source": {"persistentVolumeName": "v"},
        "taints": [{"key": "a", "effect": "NoSchedule"}],
        "selector": SELECTOR,
        "nodeAffinity": {"required": TERMS},
    },
    "status": {"phase": "Pending", "capacity": {"nvidia.com/gpu": "1"}},
    "nodeTopology": SELECTOR,
    "capacity": "1Gi",
    "allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}],
}
JUNK = [None, True, -1, 10**5000, float("nan"), "", "a\nb", "\ud800", [], [None], [[]], {}, {1: {}}]


def sharing_sample(kind):
    status = {"disruptionsAllowed": 1, "schedulingConditions": [{"transitionID": "1"}]}
    spec = SPECS.get(kind.partition(".")[0], {})
    return {"metadata": METADATA, "spec": spec, "status": status, "value": 1}


def damaged(value):
    """Yield copies of `value` with one part replaced by junk, for every part and all junk."""
    yield from JUNK
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: each} for each in damaged(child))
    elif isinstance(value, list):
        yield from ([each] for each in damaged(value[0]))


def test_each_source_has_a_collection_of_its_own():
    assert len(READERS) == len(SOURCES)
    for source in SOURCES:
        slim = read(source.kind).object
        assert slim.collection == source.kind
        assert slim.key == ("team/x" if source.namespaced else "x")


def test_only_kinds_from_crds_or_behind_a_feature_gate_are_optional():
    built_in = {"", "apps", "batch", "policy", "scheduling.k8s.io", "storage.k8s.io"}

    assert {source.group for source in SOURCES if not source.optional} == built_in
    gated = [source.kind for source in SOURCES if source.optional and source.group in built_in]
    assert gated == ["PodGroup.scheduling.k8s.io", "Workload.scheduling.k8s.io"]


@pytest.mark.parametrize("kind", READERS)
def test_no_damage_makes_a_reader_raise(kind):
    for_placement = kind in PLACEMENT_KINDS + NEVER_LARGE
    sample = PLACEMENT_KINDS_AT_ONCE if for_placement else sharing_sample(kind)
    sample = DRA_SAMPLES.get(kind, sample)
    before = copy.deepcopy(sample)
    assert read(kind, **sample).problem is None

    for field, value in sample.items():
        for junk in damaged(value):
            if field == "metadata" and not isinstance(junk, dict):
                continue
            slim, problem = read(kind, **sample | {field: junk})

            assert type(slim).model_validate_json(slim.encode()) == slim
            assert "\n" not in (problem or "")
    assert before == sample


@pytest.mark.parametrize(
    "kind", [*PLACEMENT_KINDS, "DisruptionBudget", "Topology", "JobSet.jobset.x-k8s.io"]
)
def test_oversized_objects_are_cut_down(kind):
    many = [f"{number:060}" for number in range(5000)]

    slim, problem = read(
        kind,
        {"labels": dict.fromkeys(many, "")},
        spec={
            "accessModes": many,
            "drivers": [{"name": each, "allocatable": {"count": 1}} for each in many],
            "selector": {"matchLabels": dict.fromkeys(many, "")},
            "levels": [{"nodeLabel": each} for each in many],
            "replicatedJobs": [{"name": each} for each in many],
            "startupPolicy": {"startupPolicyOrder": "InOrder"},
        },
        allowedTopologies=[{"matchLabelExpressions": [{"key": "zone", "values": many}]}],
        nodeTopology={"matchLabels": dict.fromkeys(many, "")},
    )

    assert "limit of 256 KiB" in problem
    assert len(slim.encode()) <= MAX_OBJECT_BYTES
