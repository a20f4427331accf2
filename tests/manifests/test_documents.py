import io
import json

import pytest
import yaml

from headrace.errors import HeadraceError
from headrace.kube import documents
from headrace.manifests import entries
from headrace.manifests.cluster import read_cluster
from tests.manifests.inputs import NOW_MS, of_kind, pod, pod_names, read_file

PODS = [pod("a"), pod("b")]
AS_YAML = yaml.safe_dump_all(PODS)
AS_JSON = "".join(json.dumps(each, indent="\t") for each in PODS)
UNTYPED = [{"metadata": each["metadata"], "spec": each["spec"]} for each in PODS]
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40)
)
ALIAS_CHAIN = "a0: &a0 {}\n" + "".join(
    f"a{level + 1}: &a{level + 1} {{<<: *a{level}}}\n" for level in range(200)
)

FORMS = {
    "yaml": "---\n# nothing\n---\n" + AS_YAML + "---\n",
    "windows yaml": AS_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell yaml": AS_YAML.encode("utf-16"),
    "flow yaml": yaml.safe_dump(PODS, default_flow_style=True),
    "concatenated json": AS_JSON,
    "windows json": AS_JSON.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell json": AS_JSON.encode("utf-16"),
    "separated json": "\n---\n".join(map(json.dumps, PODS)),
    "array": json.dumps(PODS),
    "list": json.dumps({"kind": "List", "items": PODS}),
    "typed list": json.dumps({"kind": "PodList", "apiVersion": "v1", "items": UNTYPED}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(tmp_path, form):
    manifests = read_file(tmp_path, FORMS[form], "dump")

    assert pod_names(manifests) == ["a", "b"]
    assert manifests == read_file(tmp_path, AS_YAML)


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(AS_JSON.encode())))

    assert pod_names(read_cluster(["-"], NOW_MS)) == ["a", "b"]


def test_folder_is_read_in_order_without_hidden_or_other_files(tmp_path):
    for name in ("c.YML", "a/b.json", "a/a.yaml", ".git/d.yaml", "e.txt"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(pod(path.stem)))

    assert pod_names(read_cluster([str(tmp_path)], NOW_MS)) == ["a", "b", "c"]


def test_missing_file_and_empty_folder_are_errors(tmp_path):
    with pytest.raises(HeadraceError, match=r"gone\.yaml: No such file"):
        read_cluster([str(tmp_path / "gone.yaml")], NOW_MS)
    with pytest.raises(HeadraceError, match=r"holds no \.yaml"):
        read_cluster([str(tmp_path)], NOW_MS)


def test_empty_file_gets_a_note(tmp_path):
    assert read_file(tmp_path, "").notes == [f"{tmp_path}/in.yaml is empty"]


def test_anchors_merge_keys_and_unquoted_times(tmp_path):
    text = """
kind: Pod
metadata:
  name: a
  creationTimestamp: 1970-01-01T00:00:05Z
  labels: &labels {day: 2024-13-45, at: 12:30, tier: web}
spec:
  containers: [{name: main}]
  nodeSelector: {<<: *labels, tier: db}
"""

    read = of_kind(read_file(tmp_path, text), "Pod")["a"]

    assert read.created_ms == 5000
    values = [each.values[0] for each in read.needs.node_rules.selector]
    assert values == ["12:30", "2024-13-45", "db"]


REFUSALS = {
    "tab": ("in.yaml", "a:\n\tb: 1\n", "line 2: not valid YAML"),
    "tag": ("in.yaml", "a: 1\nb: !!python/name:os.getcwd x\n", "line 2: not valid YAML"),
    "bad number": ("in.yaml", "a: 1\nb: !!int x\n", "line 2: not valid YAML"),
    "not text": ("in.yaml", b"a: 1\nb: caf\xe9\n", "line 2: not readable as text"),
    "yaml key twice": ("in.yaml", "kind: Pod\nspec: {}\nkind: Pod\n", 'line 3: the key "kind"'),
    "json key twice": ("in.json", '{"a": {"a": "}"},\n"b": 1,\n"a": 2}', 'line 3: the key "a"'),
    "cut short": ("dump", '{"a": 1}\n{"items": [', "line 2: not valid JSON"),
    "deep yaml": ("in.yaml", "a: " + "[" * 200_000, "line 1: nested deeper"),
    "deep block": ("in.yaml", "- " * 200_000, "line 1: nested deeper"),
    "deep json": ("in.json", "\n" + "[" * 200_000, "line 2: nested deeper"),
    "just too deep": ("in.json", "[" * 101 + "]" * 101, "line 1: nested deeper"),
    "alias chain": ("in.yaml", ALIAS_CHAIN, "nested deeper"),
    "alias bomb": ("in.yaml", ALIAS_BOMB, "aliases expand past the limit"),
    "alias cycle": ("in.yaml", "a: &a [*a]", "line 1: the alias *a"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_unparsable_file_is_refused_with_its_line(tmp_path, case):
    name, content, cause = REFUSALS[case]

    with pytest.raises(HeadraceError) as refusal:
        read_file(tmp_path, content, name)

    assert f"{name}, line " in str(refusal.value)
    assert cause in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "limit"), [(entries, "MAX_FILE_BYTES"), (documents, "MAX_YAML_BYTES")]
)
def test_size_limits(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, len(AS_YAML) - 1)

    with pytest.raises(HeadraceError, match="over the limit"):
        read_file(tmp_path, AS_YAML)
