"""Unknown fields: faults if they could change the plan, and notes if not."""

import copy
import json
from pathlib import Path

import pytest
import yaml

from headrace.manifests.cluster import read_cluster
from headrace.manifests.fields import KUBERNETES_FIELDS, MAX_NAMED_FIELDS, struct_of
from headrace.manifests.kinds import KINDS
from headrace.simulation.plan import make_plan
from headrace_schemas import Policy
from testbed import field_names
from tests.cli.inputs import EXAMPLES
from tests.manifests.inputs import NOW_MS, manifest, pod, read, read_file

ROOT = Path(__file__).parents[2]
STORED = {"uid": "u", "resourceVersion": "7"}
VERSIONS = {kind.api_kind: kind.api_version for kind in reversed(KINDS)}
CONTAINER = "spec.containers[0]"
NODE = manifest("Node", "n1", status={"allocatable": {"cpu": 8, "nvidia.com/gpu": 1}})


def written(kind, text, metadata=None):
    return manifest(kind, "x", metadata, apiVersion=VERSIONS[kind], **yaml.safe_load(text))


def container(text):
    return f"spec: {{containers: [{{name: c, {text}}}]}}"


def in_spec(text):
    return f"spec: {{containers: [{{name: c}}], {text}}}"


LIMIT = container("resources: {limit: {nvidia.com/gpu: 8}}")
SLIPS = [
    ("Pod", LIMIT, f"{CONTAINER}.resources.limit", "limits"),
    ("Pod", container("Resources: {}"), f"{CONTAINER}.Resources", "resources"),
    ("Pod", container("limits: {}"), f"{CONTAINER}.limits", "spec.containers.resources.limits"),
    ("Pod", container("limit: {}"), f"{CONTAINER}.limit", "spec.containers.resources.limits"),
    ("Pod", container("nodeSelector: {}"), f"{CONTAINER}.nodeSelector", "spec.nodeSelector"),
    ("Pod", in_spec("scheduler_name: a"), "spec.scheduler_name", "schedulerName"),
    ("Pod", in_spec("tolerations: [{efect: a}]"), "spec.tolerations[0].efect", "effect"),
    ("Pod", in_spec("nodeAffinity: {}"), "spec.nodeAffinity", "spec.affinity.nodeAffinity"),
    ("Pod", in_spec("") + "\nlabels: {a: b}", "labels", "metadata.labels"),
    ("Node", "spec: {taint: []}", "spec.taint", "taints"),
    ("Node", "status: {allocateable: {}}", "status.allocateable", "allocatable"),
    ("Job", "spec: {suspend: true, paralellism: 4}", "spec.paralellism", "parallelism"),
    (
        "CronJob",
        f"spec: {{jobTemplate: {{spec: {{template: {{{LIMIT}}}}}}}}}",
        f"spec.jobTemplate.spec.template.{CONTAINER}.resources.limit",
        "limits",
    ),
    ("Queue", "spec: {resources: {gpus: {}}}", "spec.resources.gpus", "gpu"),
    ("Queue", "spec: {resources: {gpu: {limits: 1}}}", "spec.resources.gpu.limits", "limit"),
    ("PodGroup", "spec: {minMembers: 4}", "spec.minMembers", "minMember"),
    ("PriorityClass", "globalDefualt: true", "globalDefualt", "globalDefault"),
    ("PodDisruptionBudget", "spec: {minAvaliable: 1}", "spec.minAvaliable", "minAvailable"),
    ("PersistentVolumeClaim", "spec: {accessMode: []}", "spec.accessMode", "accessModes"),
    ("RuntimeClass", "overhead: {podfixed: {}}", "overhead.podfixed", "podFixed"),
    ("LimitRange", "spec: {limits: [{type: Pod, mx: {}}]}", "spec.limits[0].mx", "max"),
    (
        "PyTorchJob",
        "spec: {pytorchReplicaSpecs: {Worker: {replica: 4}}}",
        "spec.pytorchReplicaSpecs.Worker.replica",
        "replicas",
    ),
    (
        "JobSet",
        "spec: {replicatedJobs: [{name: a, template: {parallelism: 2}}]}",
        "spec.replicatedJobs[0].template.parallelism",
        "spec.replicatedJobs.template.spec.parallelism",
    ),
]


@pytest.mark.parametrize("metadata", [None, STORED], ids=["written", "edited dump"])
@pytest.mark.parametrize(("kind", "text", "path", "meant"), SLIPS, ids=[row[2] for row in SLIPS])
def test_a_slip_is_named_with_what_was_meant(tmp_path, metadata, kind, text, path, meant):
    manifests = read(tmp_path, written(kind, text, metadata))

    # No pod is made from a CronJob's template.
    (remark,) = manifests.problems or [each for each in manifests.notes if "unknown" in each]
    assert bool(manifests.problems) == (kind != "CronJob")
    assert remark.startswith(f"{tmp_path / 'in.yaml'}: {kind} ")
    assert f"x: {path} is an unknown field" in remark
    assert remark.endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    ("kind", "text", "ending"),
    [
        ("Pod", container("resources: {gpu: 1}"), "The fields there are claims, limits, requests"),
        ("Pod", in_spec("gpus: 1"), "spec.gpus is an unknown field"),
        ("Pod", in_spec("7: 1"), "spec.7 is an unknown field"),
        (
            "Pod",
            container("securityContext: {resources: {}}"),
            "Did you mean spec.containers.resources?",
        ),
        ("Job", "spec: {suspend: true, nodeSelector: {}}", "mean spec.template.spec.nodeSelector?"),
        (
            "Queue",
            "spec: {quota: 1}",
            "cpu.quota or spec.resources.gpu.quota or spec.resources.memory.quota?",
        ),
        ("Node", "spec: {allocatable: {}}", "Did you mean status.allocatable?"),
        ("Queue", "spec: {resources: {gpu: {max: 1}}}", "are limit, overQuotaWeight, quota"),
        ("PodDisruptionBudget", "spec: {selector: {app: a}}", "matchExpressions, matchLabels"),
    ],
)
def test_any_other_unknown_field_is_a_fault_unless_a_server_stored_it(tmp_path, kind, text, ending):
    (problem,) = read(tmp_path, written(kind, text)).problems
    stored = read(tmp_path, written(kind, text, STORED))

    assert problem.endswith(ending)
    assert (stored.problems, len(stored.notes)) == ([], 1)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("Pod", container("imagePullPolcy: Always")),
        ("Pod", container("livenessProbe: {every: 5}")),
        ("Pod", container("resources: {limit: null}")),
        ("LeaderWorkerSet", "spec: {somethingNew: 1}"),
    ],
)
def test_what_cannot_change_the_plan_gets_a_note(tmp_path, kind, text):
    manifests = read(tmp_path, written(kind, text))

    assert manifests.problems == []
    assert sum("is an unknown field, and is ignored" in note for note in manifests.notes) == 1


def test_a_newer_servers_dump_gets_one_note_for_a_new_wish_and_none_for_a_new_status(tmp_path):
    containers = [{"name": "c", "resourcesByPhase": {"a": 1}}]
    status = {"phase": "Pending", "phases": ["a"], "priority": 1, "somethingNew": {"a": 1}}
    dump = [pod(f"p{n}", STORED, containers=containers) | {"status": status} for n in range(30)]

    manifests = read(tmp_path, {"apiVersion": "v1", "kind": "List", "metadata": {}, "items": dump})

    assert manifests.problems == []
    (note,) = manifests.notes
    assert f"p0: {CONTAINER}.resourcesByPhase is an unknown field, and is ignored" in note
    assert note.endswith("(and in 29 more)")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{kind: List, item: [{}]}", "List: item is an unknown field. Did you mean items?"),
        ("{kind: Pod, metdata: {name: a}}", "metdata is an unknown field. Did you mean metadata?"),
        (
            "{kind: Pod, metadata: {Name: a}}",
            "metadata.Name is an unknown field. Did you mean name?",
        ),
        ("{Kind: Pod, metadata: {name: a}}", 'kind is missing. Is "Kind" meant to be kind?'),
        (
            "{apiVersion: sheduling.run.ai/v2, kind: Queue, metadata: {name: a}}",
            "but should be scheduling.run.ai/v2",
        ),
    ],
)
def test_a_slip_that_hides_a_whole_object(tmp_path, text, cause):
    assert read_file(tmp_path, text).problems[0].endswith(cause)


def test_nothing_is_placed_on_the_strength_of_a_slip(tmp_path):
    spec = yaml.safe_load(LIMIT)["spec"] | {"schedulerName": "headrace"}
    job = manifest("Job", "j", spec={"parallelism": 2, "template": {"spec": spec}})
    manifests = read(tmp_path, NODE, pod("p", **spec), job, pod("fine", schedulerName="headrace"))

    plan = make_plan(manifests.objects, Policy(), NOW_MS)

    assert len(manifests.problems) == 2
    assert plan.pods.pop("default/fine").outcome == "bind"
    assert [each.outcome for each in plan.pods.values()] == ["pending"] * 3
    assert all("resources.limit is an unknown" in each.message for each in plan.pods.values())


def test_only_so_many_fields_of_one_object_are_named(tmp_path):
    manifests = read(tmp_path, pod("p", **{f"x{n}" * 99: 1 for n in range(500)}))

    assert len(manifests.problems) == MAX_NAMED_FIELDS


def fixed_keys(struct, value):
    for key, child in value.items():
        yield value, key
        container, inner = struct.nested.get(key, ("", None))
        for item in child.values() if container == "{}" else child if container else [child]:
            if inner:
                yield from fixed_keys(inner, item)


def test_no_misspelling_of_the_examples_changes_an_object_without_a_fault(tmp_path):
    kinds = {(kind.api_kind, kind.api_version): kind for kind in KINDS}
    documents = [
        each
        for path in sorted(EXAMPLES.glob("*.yaml"))
        for each in yaml.load_all(path.read_text(), yaml.CSafeLoader)
    ]
    tried = set()
    for document in documents:
        kind = kinds[document["kind"], document["apiVersion"]]
        right = read_file(tmp_path, json.dumps(document, default=str))
        changed = copy.deepcopy(document)
        for parent, key in list(fixed_keys(struct_of(kind), changed)):
            if (kind, key) not in tried:
                tried.add((kind, key))
                parent[key + "z"] = parent.pop(key)
                wrong = read_file(tmp_path, json.dumps(changed, default=str))
                parent[key] = parent.pop(key + "z")

                assert any(key + "z" in each for each in wrong.problems + wrong.notes), key
                assert wrong.problems or wrong.objects == right.objects, key
    assert len(tried) > 50


def test_every_manifest_of_the_project_is_read_without_a_word_on_its_fields():
    paths = [*EXAMPLES.glob("*.yaml"), *ROOT.glob("deploy/*.yaml")]
    for path in paths + list(ROOT.glob("tests/cases/**/*.yaml")):
        manifests = read_cluster([str(path)], NOW_MS)

        assert not [each for each in manifests.problems + manifests.notes if "unknown f" in each]


def test_the_table_is_as_the_client_library_generates_it():
    current = KUBERNETES_FIELDS.read_text() == field_names.table()

    assert current, "run `uv run python -m testbed.field_names`"


def differences(struct, schema, schemas, path):
    """What the schema has and the table lacks, or nests in another way."""
    for name, field in schema["properties"].items():
        container = "[]" if "items" in field else "{}" if "additionalProperties" in field else ""
        inner = field.get("items") or field.get("additionalProperties") or field
        if reference := inner.get("allOf", [inner])[0].get("$ref"):
            inner = schemas[reference.rpartition("/")[2]]
        expected = container if inner.get("properties") else None
        if name not in struct.names or struct.nested.get(name, [None])[0] != expected:
            yield f"{path}.{name}"
        elif expected is not None:
            yield from differences(struct.nested[name][1], inner, schemas, f"{path}.{name}")


def test_the_table_has_every_field_of_the_real_api_server(api):
    published = {}
    for kind in (each for each in KINDS if each.built_in and each.kind != "DeviceTaintRule"):
        path = f"/openapi/v3/{'apis' if kind.group else 'api'}/{kind.api_version}"
        published[path] = published.get(path) or api.request("GET", path)
        schemas = published[path]["components"]["schemas"]
        (schema,) = (each for name, each in schemas.items() if name.endswith(f".{kind.api_kind}"))

        assert list(differences(struct_of(kind), schema, schemas, kind.api_kind)) == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/crds/*.yaml")), ids=lambda p: p.stem)
def test_the_table_has_every_field_of_our_crds(path):
    crd = yaml.safe_load(path.read_text())["spec"]
    (kind,) = (
        each
        for each in KINDS
        if (each.api_kind, each.group) == (crd["names"]["kind"], crd["group"])
    )
    spec = crd["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]

    assert list(differences(struct_of(kind).nested["spec"][1], spec, {}, "spec")) == []
