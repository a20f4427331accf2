import pytest

from headrace.kube.objects.pod_groups import COSCHEDULING, KAI, VOLCANO
from testbed.sharing import disruption_budget, pod_group, priority_class, queue, topology
from tests.manifests.inputs import NOW_MS, POD_SPEC, manifest, of_kind, pod, read

PYTORCH_SPEC = {"pytorchReplicaSpecs": {"Worker": {"replicas": 2}}}


def owner_of(manifests, name):
    return of_kind(manifests, "Pod")[name].membership.owner


def test_every_kind_is_passed_on_and_aged_in_file_order(tmp_path):
    manifests = read(
        tmp_path,
        queue("z"),
        pod_group("g", "z"),
        queue("a"),
        manifest("Job", "j", spec={"suspend": True}),
        priority_class("high", 100),
        topology("t", "rack"),
        disruption_budget("b", {"app": "web"}, minAvailable=1),
    )

    keys = [each.key for each in manifests.objects]
    assert keys == ["z", "default/g", "a", "default/j", "high", "t", "default/b", "default"]
    ages = [each.created_ms for each in manifests.objects[:4]]
    assert ages == sorted(set(ages))
    assert 0 < ages[0] < NOW_MS
    assert (manifests.problems, manifests.notes) == ([], [])


def test_kinds_of_one_name_are_told_apart_by_group(tmp_path):
    manifests = read(
        tmp_path,
        manifest("PodGroup", "g"),
        manifest("PodGroup", "g", apiVersion="scheduling.x-k8s.io/v1alpha1"),
        {
            "kind": "PodGroupList",
            "apiVersion": "scheduling.volcano.sh/v1beta1",
            "items": [{"metadata": {"name": "g"}}],
        },
        manifest("Service", "g", {"uid": "u"}, apiVersion="serving.knative.dev/v1"),
        manifest("Topology", "g", apiVersion="kueue.x-k8s.io/v1beta1"),
    )

    *found, _ = manifests.objects
    assert [each.collection for each in found] == [
        KAI,
        COSCHEDULING,
        VOLCANO,
        "Service.serving.knative.dev",
    ]
    assert len({each.uid for each in found}) == 4
    assert manifests.problems == []


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (queue("q") | {"apiVersion": "v2"}, "should be scheduling.run.ai/v2"),
        (pod_group("g", "q") | {"kind": "Podgroup"}, "should be PodGroup"),
        (queue("q", quota="8"), 'Queue q: spec.resources.gpu.quota is "8"'),
        (pod_group("g", "q", -1), "PodGroup default/g: spec.minMember is -1"),
    ],
)
def test_slips_are_reported(tmp_path, document, cause):
    (problem,) = read(tmp_path, document).problems

    assert cause in problem


def test_hand_written_reference_resolves_by_name(tmp_path):
    manifests = read(
        tmp_path,
        pod("p", {"ownerReferences": [{"kind": "PyTorchJob", "name": "train"}]}),
        manifest("PyTorchJob", "train", {"namespace": "other"}, spec=PYTORCH_SPEC),
        manifest("PyTorchJob", "train", spec=PYTORCH_SPEC),
    )

    owner, job = owner_of(manifests, "p"), manifests.objects[2]
    assert (owner.collection, owner.uid, owner.makes_gangs) == (job.collection, job.uid, True)
    (note,) = manifests.notes
    assert 'pods are not made from the kind "PyTorchJob"' in note


def test_reference_to_an_earlier_owner_of_the_same_name_is_kept(tmp_path):
    reference = {"kind": "Job", "name": "j", "uid": "old", "controller": True}

    manifests = read(
        tmp_path,
        pod("p", {"uid": "u", "ownerReferences": [reference]}),
        manifest("Job", "j", {"uid": "new"}),
    )

    assert owner_of(manifests, "p").uid == "old"


@pytest.mark.parametrize("kind", ["Job", "Deployment"])
def test_expanded_pods_are_owned_by_their_workload(tmp_path, kind):
    labels = {"kai.scheduler/queue": "team"}

    manifests = read(
        tmp_path, manifest(kind, "w", {"labels": labels}, spec={"template": {"spec": POD_SPEC}})
    )

    owner, workload = owner_of(manifests, "w-0"), of_kind(manifests, "Workload")["w"]
    assert (owner.collection, owner.uid) == (workload.collection, workload.uid)
    assert workload.wishes.queue == "team"


def test_deployment_stands_in_for_a_replica_set_that_was_left_out(tmp_path):
    metadata = {
        "ownerReferences": [{"kind": "ReplicaSet", "name": "web-5d"}],
        "labels": {"pod-template-hash": "5d"},
    }

    manifests = read(tmp_path, manifest("Deployment", "web"), pod("p", metadata))

    assert owner_of(manifests, "p").uid == of_kind(manifests, "Workload")["web"].uid


def test_system_class_is_there_for_whoever_names_it(tmp_path):
    manifests = read(tmp_path, pod_group("g", "q", priority_class="system-node-critical"))

    assert of_kind(manifests, "PriorityClass")["system-node-critical"].value == 2_000_001_000
