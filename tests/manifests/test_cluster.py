import pytest

from tests.manifests.inputs import NOW_MS, manifest, of_kind, pod, pod_names, read

DEFAULT_CLASS = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}


def test_identity_and_age_are_filled_in_file_order(tmp_path):
    dated = pod("old", {"uid": "u", "creationTimestamp": "1970-01-01T00:00:01Z"})
    documents = [pod("z"), dated, pod("a", {"namespace": "team"})]

    manifests = read(tmp_path, *documents)

    z, old, a = of_kind(manifests, "Pod").values()
    assert (z.key, a.key, old.uid) == ("default/z", "team/a", "u")
    assert 1000 == old.created_ms < z.created_ms < a.created_ms <= NOW_MS
    assert z.uid != a.uid
    assert of_kind(manifests, "Namespace")["team"].labels == {"kubernetes.io/metadata.name": "team"}
    assert manifests == read(tmp_path, *documents)


def test_generated_names_differ(tmp_path):
    names = pod_names(read(tmp_path, *[pod(None, {"generateName": "run-"})] * 3))

    assert len(set(names)) == 3
    assert all(name.startswith("run-") for name in names)


def test_other_kinds_are_skipped(tmp_path):
    kinds = ["Service", "DaemonSet", "PodTemplate", "Lease", "RoleList", "ServiceList", "Binding"]
    manifests = read(
        tmp_path,
        *[manifest(kind, "x") for kind in kinds],
        manifest("Job", "x", apiVersion="batch.example.com/v1"),
        manifest("Node", "x", apiVersion="longhorn.io/v1beta2"),
        manifest("Service", "x", apiVersion="v1"),
        manifest("Queue", "x", apiVersion="scheduling.volcano.sh/v1beta1"),
        {"replicaCount": 2},
    )

    assert (manifests.objects, manifests.problems) == ([], [])
    assert len(manifests.notes) == 1


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (pod(None), "Pod: metadata.name is missing"),
        (pod("my pod"), 'metadata.name is "my pod"'),
        (manifest(None, "a"), "object a: kind is missing"),
        (manifest("pod", "a"), 'kind is "pod", but should be Pod'),
        (manifest("Deploymnet", "a"), "should be Deployment"),
        ({"kind": "LIST", "items": []}, "should be List"),
        (manifest("Job", "a", apiVersion="v1"), "should be batch/v1"),
        ("some text", "not a Kubernetes object"),
    ],
)
def test_object_with_no_usable_identity_is_reported_and_the_rest_are_read(
    tmp_path, document, cause
):
    manifests = read(tmp_path, document, pod("good"))

    (problem,) = manifests.problems
    assert "in.yaml, line 1" in problem
    assert cause in problem
    assert pod_names(manifests) == ["good"]


@pytest.mark.parametrize(("value", "shown"), [(True, "true"), (1, "1")])
def test_unquoted_label_is_reported_and_its_pod_stays_in_safe_form(tmp_path, value, shown):
    manifests = read(tmp_path, pod("a", nodeSelector={"gpu": value}))

    assert manifests.problems == [
        f"{tmp_path}/in.yaml: Pod default/a: spec.nodeSelector.gpu is {shown}, "
        "but should be a string: quote it"
    ]
    assert of_kind(manifests, "Pod")["a"].needs.obstacle.reason == "Malformed"


def test_same_object_twice_is_a_problem_only_if_it_differs(tmp_path):
    equal = read(tmp_path, pod("a"), pod("a", {"namespace": "default"}))
    different = read(tmp_path, pod("a", priority=1), pod("a", priority=2))

    assert (pod_names(equal), equal.problems) == (["a"], [])
    assert "Pod default/a: differs" in different.problems[0]
    assert of_kind(different, "Pod")["a"].priority == 1


def test_priorities(tmp_path):
    manifests = read(
        tmp_path,
        pod("plain"),
        pod("classed", priorityClassName="high"),
        pod("stated", priorityClassName="high", priority=0),
        pod("system", priorityClassName="system-node-critical"),
        pod("unknown", priorityClassName="gone"),
        manifest("PriorityClass", "high", value=100),
        manifest("PriorityClass", "usual", value=5, globalDefault=True),
    )

    priorities = [each.priority for each in of_kind(manifests, "Pod").values()]
    assert priorities == [5, 100, 0, 2_000_001_000, 0]
    assert manifests.problems == []
    (note,) = manifests.notes
    assert '"gone"' in note


def test_only_hand_written_nodes_get_what_the_kubelet_adds(tmp_path):
    manifests = read(
        tmp_path,
        manifest("Node", "bare", status={"capacity": {"cpu": 1}}),
        manifest("Node", "full", status={"capacity": {"pods": 0}}),
        manifest("Node", "dumped", {"uid": "u"}),
    )

    bare, full, dumped = manifests.objects
    assert bare.allocatable == {"cpu": 1000, "pods": 110}
    assert bare.labels == {"kubernetes.io/hostname": "bare"}
    assert (full.allocatable, dumped.allocatable, dumped.labels) == ({}, {}, {})


def test_newest_default_class_goes_to_claims_that_name_none(tmp_path):
    manifests = read(
        tmp_path,
        manifest("PersistentVolumeClaim", "unset"),
        manifest("PersistentVolumeClaim", "empty", spec={"storageClassName": ""}),
        manifest("StorageClass", "earlier", DEFAULT_CLASS),
        manifest("StorageClass", "later", DEFAULT_CLASS),
    )

    claims = of_kind(manifests, "VolumeClaim")
    assert (claims["unset"].storage_class, claims["empty"].storage_class) == ("later", "")


def test_hand_written_claim_takes_the_volume_that_it_names(tmp_path):
    manifests = read(
        tmp_path,
        manifest("PersistentVolumeClaim", "data", spec={"volumeName": "taken"}),
        manifest("PersistentVolumeClaim", "dumped", {"uid": "u"}, spec={"volumeName": "other"}),
        manifest("PersistentVolume", "taken"),
        manifest("PersistentVolume", "free"),
        manifest("PersistentVolume", "broken", spec={"capacity": "big"}),
    )

    data, dumped, taken, free, broken, _ = manifests.objects
    assert (data.bound, dumped.bound) == (True, False)
    assert (taken.available, free.available, broken.available) == (False, True, False)
    assert (taken.claim, taken.claim_uid) == ("default/data", data.uid)
