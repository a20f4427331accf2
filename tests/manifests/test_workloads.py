import pytest

from headrace.errors import HeadraceError
from tests.manifests.inputs import POD_SPEC, manifest, of_kind, pod, pod_names, read

WEB = {"app": "web"}
TEMPLATE = {"metadata": {"labels": WEB}, "spec": POD_SPEC}


def job(status=None, **spec):
    return manifest("Job", "train", spec={"template": TEMPLATE, **spec}, status=status)


def deployment(**spec):
    defaults = {"template": TEMPLATE, "selector": {"matchLabels": WEB}}
    return manifest("Deployment", "web", spec=defaults | spec)


def owned_by(kind, name, **labels):
    return {"ownerReferences": [{"kind": kind, "name": name}], "labels": labels}


@pytest.mark.parametrize(
    ("workload", "count"),
    [
        (job(), 1),
        (job(completions=5), 1),
        (job(parallelism=4), 4),
        (job(parallelism=4, completions=3), 3),
        (job({"succeeded": 4}, parallelism=4, completions=6), 2),
        (job({"succeeded": 1}, parallelism=4), 0),
        (job(suspend=True), 0),
        (job({"conditions": [{"type": "Failed", "status": "True"}]}), 0),
        (deployment(), 1),
        (deployment(replicas=2.0), 2),
        (deployment(replicas=0), 0),
    ],
)
def test_number_of_pods(tmp_path, workload, count):
    manifests = read(tmp_path, workload)

    assert (len(pod_names(manifests)), manifests.problems) == (count, [])


def test_pods_take_the_workloads_place_and_skip_names_in_use(tmp_path):
    manifests = read(tmp_path, pod("first"), deployment(replicas=2), pod("web-1"))

    assert pod_names(manifests) == ["first", "web-0", "web-2", "web-1"]


def test_job_pods_get_the_controllers_labels(tmp_path):
    pods = of_kind(read(tmp_path, job(parallelism=2, completionMode="Indexed")), "Pod")

    labels = pods["train-1"].labels
    assert labels["app"] == "web"
    assert labels["job-name"] == labels["batch.kubernetes.io/job-name"] == "train"
    assert labels["batch.kubernetes.io/job-completion-index"] == "1"


@pytest.mark.parametrize(
    "documents",
    [
        [job(), pod("p", owned_by("Job", "train"))],
        [job(), pod("p", {"labels": {"job-name": "train"}})],
        [deployment(), pod("p", {"labels": WEB})],
        [deployment(), pod("p", owned_by("ReplicaSet", "web-5d", **{"pod-template-hash": "5d"}))],
        [
            deployment(),
            manifest("ReplicaSet", "rs", owned_by("Deployment", "web")),
            pod("p", owned_by("ReplicaSet", "rs")),
        ],
    ],
)
def test_workload_with_pods_in_the_input_is_not_expanded(tmp_path, documents):
    assert pod_names(read(tmp_path, *documents)) == ["p"]


@pytest.mark.parametrize(
    "metadata", [{"labels": WEB, "namespace": "other"}, owned_by("Job", "other", **WEB)]
)
def test_anothers_pods_do_not_count(tmp_path, metadata):
    assert pod_names(read(tmp_path, deployment(), pod("p", metadata))) == ["web-0", "p"]


def test_fault_in_a_template_is_reported_once(tmp_path):
    manifests = read(tmp_path, deployment(replicas=3, template={"spec": {}}))

    (problem,) = manifests.problems
    assert "Deployment default/web: in spec.template, spec.containers is missing" in problem
    assert len(pod_names(manifests)) == 3


@pytest.mark.parametrize(
    ("workload", "cause"),
    [(deployment(replicas=-1), "spec.replicas is -1"), (job(template=None), "template is missing")],
)
def test_malformed_workload_makes_no_pods(tmp_path, workload, cause):
    manifests = read(tmp_path, workload)

    assert cause in manifests.problems[0]
    assert pod_names(manifests) == []


def test_workload_of_another_kind_gets_a_note(tmp_path):
    (note,) = read(tmp_path, manifest("StatefulSet", "db", spec={"template": TEMPLATE})).notes

    assert "StatefulSet" in note


def test_too_many_replicas_are_refused(tmp_path):
    with pytest.raises(HeadraceError, match=r"Deployment default/web: .* limit of 100,000"):
        read(tmp_path, deployment(replicas=2_000_000_000))
