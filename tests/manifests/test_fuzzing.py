"""Damaged manifests get a plan or a refusal that names the file, and never a traceback.

HEADRACE_TEST_FUZZ=5000 tries that many of each.
"""

import copy
import json
import os
import re
import tempfile
from pathlib import Path

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import HeadraceError
from headrace.kube.objects.quantities import MAX_MILLI, parse_milli
from headrace.manifests.cluster import Manifests
from headrace.simulation.plan import make_plan
from headrace_schemas import Policy
from tests.cli.inputs import EXAMPLES
from tests.kube.device_plugins.garbage import NODES, PIECES, PODS, survives_the_log
from tests.manifests.inputs import NOW_MS, manifest, pod, read_file
from tests.manifests.test_admission import KATA, RANGES, SANDBOX, limit_range

RUNS = int(os.environ.get("HEADRACE_TEST_FUZZ", "100"))
TEMPLATE = {"metadata": {"labels": {"a": "b"}}, "spec": pod("a", schedulerName="headrace")["spec"]}
SELECTOR = {"matchLabels": {"a": "b"}}
OWNER = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "controller": True}
WORKLOADS = [
    manifest("Node", "n1", apiVersion="v1", status={"allocatable": {"cpu": "4"}}),
    manifest("Deployment", "web", apiVersion="apps/v1", spec={"replicas": 2, "template": TEMPLATE}),
    manifest("Job", "j", apiVersion="batch/v1", spec={"parallelism": 2, "template": TEMPLATE}),
    manifest("PodDisruptionBudget", "b", spec={"minAvailable": "50%", "selector": SELECTOR}),
    manifest("PriorityClass", "high", value=10, globalDefault=True),
    limit_range(RANGES["pod"]),
    KATA,
    pod("c", runtimeClassName="kata", resources={"limits": {"cpu": 1}}, tolerations=[SANDBOX]),
    {"kind": "List", "items": [pod("b", {"ownerReferences": [OWNER]}, priorityClassName="high")]},
]


def named(item, name, **spec):
    metadata = item["metadata"] | {"name": name, "uid": name}
    return item | {"metadata": metadata, "spec": item["spec"] | spec}


# Each dialect's node, with each dialect's pod both bound to it and pending.
DIALECTS = [
    [node, named(each, "bound", nodeName="n1"), named(each, "pending")]
    for node in NODES
    for each in PODS
]
EXAMPLE_CLUSTERS = [
    list(yaml.load_all(path.read_text(), yaml.CSafeLoader))
    for path in sorted(EXAMPLES.glob("*.yaml"))
]
VALUES = [None, True, 0, -1, 3, 1.5, 2**31, 2**63, 1e308, [], [None], [{}], {}, {"": None}, "9Ei"]
NUMBERS = ["0", "2", "64", "1024", "1025", "65536", "67108864", "0.001", "0.9999", "1e-9"]
SYNTAX = [*PIECES, "&a ", "*a", "<<: ", "!!set ", "!!omap ", "!!int ", "? ", "- ", "\n---\n", "\0"]
SYNTAX += ["~", ".inf", ".nan", "0x", "0o9", "|\n", "#", "'", "\t", "\r", "%YAML 9.9\n", "\ufeff"]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def spliced(random, text, pieces):
    at = random.randint(0, len(text))
    return text[:at] + random.choice(pieces) + text[at + random.randint(0, 3) :]


def a_cluster(random):
    clusters = random.choice([DIALECTS, DIALECTS, EXAMPLE_CLUSTERS, [WORKLOADS]])
    return json.loads(json.dumps(random.choice(clusters), default=str))


def with_damaged_values(random):
    cluster = a_cluster(random)
    for _ in range(random.randint(1, 3)):
        found = list(places(cluster))
        of_gpus = [each for each in found if re.search("gpu|cuda|mig|hami|nos", str(each[1]))]
        parent, key = random.choice(random.choice([found, of_gpus or found]))
        other, other_key = random.choice(found)
        if isinstance(parent[key], str) and random.randint(0, 2):
            parent[key] = spliced(random, parent[key], PIECES)
        else:
            parent[key] = copy.deepcopy(random.choice([*VALUES, *NUMBERS, other[other_key]]))
    return json.dumps(cluster).encode()


def with_damaged_syntax(random):
    cluster = a_cluster(random)
    text = yaml.dump_all(cluster, Dumper=yaml.CSafeDumper)
    text = text if random.randint(0, 3) else json.dumps(cluster)
    for _ in range(random.randint(1, 3)):
        text = spliced(random, text, SYNTAX)
    return text.encode(errors="surrogatepass")


def check(content):
    with tempfile.TemporaryDirectory() as folder:
        try:
            read = read_file(Path(folder), content, "in")
        except HeadraceError as refusal:
            read = Manifests(objects=[], problems=[str(refusal)], notes=[])
    assert all(folder in problem for problem in read.problems)
    assert all(map(survives_the_log, read.objects))
    planned = make_plan(read.objects, Policy(), NOW_MS)
    assert set(planned.pods) == {each.key for each in read.objects if each.kind == "Pod"}


@settings(max_examples=RUNS)
@given(st.randoms(use_true_random=True))
def test_damaged_values_and_annotations(random):
    check(with_damaged_values(random))


@settings(max_examples=RUNS)
@given(st.randoms(use_true_random=True))
def test_damaged_syntax(random):
    check(with_damaged_syntax(random))


@settings(max_examples=RUNS)
@given(st.text("0123456789.+-eEinumkKMGTP \n٣") | st.text() | st.floats() | st.integers())
def test_any_quantity_is_in_range_or_refused(value):
    try:
        milli = parse_milli(value)
    except ValueError as refusal:
        milli = str(refusal)

    assert milli.startswith("should ") if isinstance(milli, str) else 0 <= milli <= MAX_MILLI
