"""docs/labels.md has every label and annotation that the source names, and no other."""

import ast
import re
from fnmatch import fnmatchcase

import pytest

from tests.docs.pages import ROOT, prose

SOURCES = sorted((ROOT / "streams/headrace").rglob("*.py"))
PREFIXED = re.compile(r"[a-z0-9-]+(\.[a-z0-9-]+)+/[\w.-]+")
PLAIN = re.compile(r"[a-z][\w.-]+")
OF_KEYS = re.compile(r"(LABEL|ANNOTATION)S?$")
# What is written like a key, and is none.
API_VERSION = r".*/v\d\w*"
RESOURCE = (
    r"[\w.-]+/gpu|nvidia\.com/(gpu(mem.*|cores|-.*|\.shared)|mig-.*|priority)"
    r"|gpu\.intel\.com/(i915|xe)|tencent\.com/vcuda-.*"
)
OTHER = (
    r"node\.kubernetes\.io/(not-ready|unreachable|unschedulable)"
    r"|kubernetes\.io/(aws-ebs|azure-disk|cinder|gce-pd|portworx-volume|no-provisioner)"
    r"|client\.authentication\.k8s\.io/exec"
)
NO_KEY = re.compile(f"{API_VERSION}|{RESOURCE}|{OTHER}")


def strings(node):
    return [n.value for n in ast.walk(node) if isinstance(getattr(n, "value", None), str)]


def plain_keys(node):
    """A key without a prefix shows by where it stands."""
    match node:
        case ast.Assign([ast.Name(name)], value) if OF_KEYS.search(name):
            if isinstance(value, ast.Constant | ast.Tuple):
                return strings(value)
        case ast.Call(ast.Attribute(of, "get"), [ast.Constant(str() as key), *_]) | ast.Subscript(
            of, ast.Constant(str() as key)
        ) if ast.unparse(of).endswith(("labels", "annotations")):
            return [key]
        case ast.ClassDef(name) if name.endswith("Annotations"):
            aliases = (n for n in ast.walk(node) if getattr(n, "arg", None) == "alias")
            return [key for alias in aliases for key in strings(alias)]
    return []


def keys_in(source):
    tree = ast.parse(source)
    plain = {key for node in ast.walk(tree) for key in plain_keys(node) if PLAIN.fullmatch(key)}
    prefixed = set(filter(PREFIXED.fullmatch, strings(tree)))
    return plain | {key for key in prefixed if not NO_KEY.fullmatch(key)}


def listed():
    first_cells = re.findall(r"^\| (.*?) \|", text := prose("docs/labels.md"), re.M)
    return set(re.findall(r"`([^`]+)`", " ".join([*first_cells, text.rpartition("|")[2]])))


def test_every_key_in_the_source_is_listed():
    patterns = listed()
    keys = set().union(*(keys_in(path.read_text()) for path in SOURCES))

    assert {key for key in keys if not any(fnmatchcase(key, each) for each in patterns)} == set()


def test_every_listed_key_is_in_the_source():
    source = "".join(path.read_text() for path in SOURCES)
    parts = {part for key in listed() for part in key.removesuffix("/*").split("*")}

    assert {part for part in parts if part not in source} == set()


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ('read(pod, "example.com/team")', "example.com/team"),
        ('TEAM_LABEL = "team"', "team"),
        ('pod.labels.get("team", "")', "team"),
        ('annotations["team"] = name', "team"),
        ('class JobAnnotations(Shape):\n    owner: str = Field("", alias="team")', "team"),
    ],
)
def test_a_new_key_would_be_noticed(source, key):
    assert keys_in(source) == {key}
