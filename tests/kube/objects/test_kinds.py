import copy
from typing import get_args

import pytest

from headrace.kube.objects.kinds import SOURCES
from headrace.kube.objects.node_rules import PREFERRED, REQUIRED
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from headrace_schemas.objects import Kind
from tests.kube.objects.raw import container, expression, read

SELECTOR = {"matchLabels": {"a": "b"}, "matchExpressions": [expression("c", "In", "d")]}
TERMS = {"nodeSelectorTerms": [SELECTOR]}
POD_TERM = {"topologyKey": "zone", "labelSelector": SELECTOR, "matchLabelKeys": ["app"]}
# Each reader takes its own fields from this and passes over the rest.
EVERY_KIND_AT_ONCE = {
    "metadata": {
        "labels": {"app": "web"},
        "annotations": {"gpu-memory": "1"},
        "creationTimestamp": "2025-01-01T00:00:00Z",
    },
    "spec": {
        "priority": 1,
        "containers": [container({"cpu": "1", "nvidia.com/gpu": 1}, ports=[{"hostPort": 80}])],
        "affinity": {
            "nodeAffinity": {REQUIRED: TERMS},
            "podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": POD_TERM}]},
        },
        "topologySpreadConstraints": [POD_TERM | {"maxSkew": 1}],
        "tolerations": [{"key": "a", "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}],
        "taints": [{"key": "a", "effect": "NoSchedule"}],
        "selector": SELECTOR,
        "nodeAffinity": {"required": TERMS},
    },
    "status": {"phase": "Pending", "capacity": {"nvidia.com/gpu": "1"}},
    "allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}],
}
JUNK = [None, True, -1, 10**5000, float("nan"), "", "a\nb", "\ud800", [], [None], [[]], {}, {1: {}}]


def damaged(value):
    """Yield copies of `value` with one part replaced by junk, for every part and all junk."""
    yield from JUNK
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: each} for each in damaged(child))
    elif isinstance(value, list):
        yield from ([each] for each in damaged(value[0]))


def test_there_is_one_source_for_each_kind():
    assert sorted(source.kind for source in SOURCES) == sorted(get_args(Kind))


@pytest.mark.parametrize("kind", get_args(Kind))
def test_no_damage_makes_a_reader_raise(kind):
    before = copy.deepcopy(EVERY_KIND_AT_ONCE)
    assert read(kind, **EVERY_KIND_AT_ONCE).problem is None

    for field, value in EVERY_KIND_AT_ONCE.items():
        for junk in damaged(value):
            if field == "metadata" and not isinstance(junk, dict):
                continue
            slim, problem = read(kind, **EVERY_KIND_AT_ONCE | {field: junk})

            assert type(slim).model_validate_json(slim.encode()) == slim
            assert "\n" not in (problem or "")
    assert before == EVERY_KIND_AT_ONCE


@pytest.mark.parametrize("kind", get_args(Kind))
def test_oversized_objects_are_cut_down(kind):
    many = [f"{number:060}" for number in range(5000)]

    slim, problem = read(
        kind,
        {"labels": dict.fromkeys(many, "")},
        spec={"accessModes": many},
        allowedTopologies=[{"matchLabelExpressions": [{"key": "zone", "values": many}]}],
    )

    assert "limit of 256 KiB" in problem
    assert len(slim.encode()) <= MAX_OBJECT_BYTES
