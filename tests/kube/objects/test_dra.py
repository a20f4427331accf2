from types import SimpleNamespace

import pytest

from headrace.kube.cel import results
from headrace.kube.cel.results import SelectorCache, selector_results
from headrace.kube.objects.resource_claims import read_device_class
from headrace_schemas.dra import DeviceGpu, PodClaim
from tests.kube.objects.raw import read, read_pod

SECRET = {"opaque": {"driver": "d", "parameters": {"password": "hunter2"}}}
H100 = "NVIDIA H100 80GB HBM3"


def device(name="gpu-0", **strings):
    return {"name": name, "attributes": {key: {"string": text} for key, text in strings.items()}}


def read_slice(*devices, driver="gpu.nvidia.com", name="x", **spec):
    usual = {"driver": driver, "pool": {"name": "p"}, "nodeName": "n1", "devices": list(devices)}
    return read("ResourceSlice", {"name": name}, spec=usual | spec).object


def read_claim(exactly=None, status=None, **devices):
    request = {"name": "gpu", "exactly": {"deviceClassName": "c"} | (exactly or {})}
    spec = {"devices": {"requests": [request]} | devices}
    return read("ResourceClaim", spec=spec, status=status).object


@pytest.mark.parametrize(
    ("driver", "strings", "gpu"),
    [
        (
            "gpu.nvidia.com",
            {"type": "gpu", "uuid": "GPU-a", "productName": H100},
            DeviceGpu(card="GPU-a", model="NVIDIA-H100-80GB-HBM3"),
        ),
        (
            "gpu.nvidia.com",
            {"uuid": "MIG-b", "parentUUID": "GPU-a", "profile": "3g.40gb"},
            DeviceGpu(card="GPU-a", milli=428),
        ),
        (
            "gpu.nvidia.com",
            {"parentUUID": "GPU-a", "profile": "1g.6gb", "productName": "NVIDIA A30"},
            DeviceGpu(card="GPU-a", milli=250, model="NVIDIA-A30"),
        ),
        (
            "gpu.amd.com",
            {"type": "amdgpu-partition", "partitionProfile": "cpx_nps1", "parentPciAddr": "0:1"},
            DeviceGpu(card="0:1", milli=125),
        ),
        ("compute-domain.nvidia.com", {"type": "channel"}, None),
        ("dra.net", {}, None),
    ],
)
def test_a_device_costs_its_part_of_a_gpu(driver, strings, gpu):
    assert read_slice(device(**strings), driver=driver).devices[0].gpu == gpu


def test_a_partition_with_no_profile_costs_its_part_of_the_counters():
    counters = {name: {"value": "1"} for name in "abcd"}
    quarter = {"consumesCounters": [{"counterSet": "s", "counters": {"b": {"value": "1"}}}]}

    found = read_slice(device() | quarter, sharedCounters=[{"name": "s", "counters": counters}])

    assert found.devices[0].gpu == DeviceGpu(card="s", milli=250)


def test_a_field_that_is_not_understood_costs_only_its_device():
    newer = device("b") | {"nodeAllocatableResources": {"cpu": {}}}
    listed = {"name": "c", "attributes": {"roots": {"strings": ["a"]}}}

    found = read_slice(device("a"), newer, listed)

    assert [found.problem, *(each.problem for each in found.devices)] == [
        None,
        None,
        "spec.devices[1].nodeAllocatableResources is not supported",
        "spec.devices[2].attributes.roots.strings is not supported",
    ]
    assert "skipNodeOperations is not" in read_slice(skipNodeOperations=["*"]).problem


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"exactly": {"derivedAttributes": [{}]}}, "[0].exactly.derivedAttributes is not supp"),
        ({"exactly": {"allocationMode": "Most"}}, 'allocationMode is "Most"'),
        ({"exactly": {"selectors": [{"wasm": {"a": 1}}]}}, "selectors[0].wasm is not supported"),
        ({"constraints": [{"requests": ["gpu"]}]}, "either matchAttribute or distinctAttribute"),
        ({"constraints": [{"requests": ["nic"], "matchAttribute": "a/b"}]}, "which is no request"),
    ],
)
def test_a_claim_that_is_not_understood_is_named_and_keeps_its_devices(fields, named):
    result = {"request": "gpu", "driver": "d", "pool": "p", "device": "gpu-0"}

    claim = read_claim(status={"allocation": {"devices": {"results": [result]}}}, **fields)

    assert named in claim.problem
    assert [each.device for each in claim.allocation.devices] == ["gpu-0"]


def test_opaque_configuration_stays_out_of_the_log():
    claim = read_claim(config=[SECRET], status={"allocation": {"devices": {"config": [SECRET]}}})
    device_class = read("DeviceClass", spec={"config": [SECRET]}).object

    assert (claim.problem, device_class.problem, device_class.has_config) == (None, None, True)
    assert b"hunter2" not in claim.encode() + device_class.encode()


def test_a_condition_counts_only_for_its_own_device():
    def of(name, **fields):
        return {"driver": "d", "pool": "p", "device": name, **fields}

    def conditions(**true):
        asked = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Lost"]}
        reports = [of(k, conditions=[{"type": v, "status": "True"}]) for k, v in true.items()]
        allocation = {"devices": {"results": [of("a", **asked), of("b", **asked)]}}
        claim = read_claim(status={"allocation": allocation, "devices": reports})
        return claim.awaited, claim.failed

    assert conditions(a="Attached") == ("Attached", None)
    assert conditions(a="Attached", b="Attached") == (None, None)
    assert conditions(a="Attached", b="Lost") == ("Attached", "Lost")


def test_a_pod_learns_of_its_templates_claims_from_its_status():
    entries = [{"name": name, "resourceClaimTemplateName": "t"} for name in "abc"]
    statuses = [{"name": "a", "resourceClaimName": "made"}, {"name": "b"}]

    pod, _ = read_pod(
        status={"resourceClaimStatuses": statuses},
        resourceClaims=[*entries, {"name": "d", "resourceClaimName": "shared"}],
    )

    assert pod.resource_claims == (
        PodClaim(entry="a", claim="made", generated=True),
        PodClaim(entry="c", generated=True),
        PodClaim(entry="d", claim="shared"),
    )


def selecting(name, expression, expressions):
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    return read_device_class({"metadata": {"name": name, "uid": "u"}, "spec": spec}, expressions)[0]


def verdicts(objects):
    return {
        (selector, content): result.verdicts
        for each in objects
        for result in each.results
        for selector in result.selectors
        for content in result.contents
    }


def test_results_tell_a_match_from_an_error_and_spare_a_device_that_is_never_allocated():
    expressions = {}
    odd = device("d") | {"newer": True}
    found = read_slice(device("a", type="gpu"), device("b", type="mig"), device("c"), odd)
    gpus = selecting("gpus", "device.attributes['gpu.nvidia.com'].type == 'gpu'", expressions)

    (logged,) = selector_results([found, gpus], expressions)

    assert verdicts([logged]) == {(gpus.selectors[0], found.content): "10e1"}
    assert logged.results[0].error.startswith('no such key: type, in "device.attributes[')
    assert logged.expressions == expressions


def test_slices_that_share_a_call_each_get_their_own_results():
    expressions = {}
    slices = [read_slice(*(device(type=kind) for kind in kinds)) for kinds in ("ab", "", "bba")]
    wanted = selecting("a", "device.attributes['gpu.nvidia.com'].type == 'a'", expressions)

    logged = verdicts(selector_results(slices, expressions))

    assert [logged[wanted.selectors[0], each.content] for each in slices] == ["10", "", "001"]


def test_a_slow_selector_gives_way_to_a_quick_one(monkeypatch):
    now, asked, expressions = [0], [], {}

    def evaluate(expression, devices):
        asked.append(expression)
        now[0] += results.TURN_S * (expression == "slow")
        return [True] * len(devices)

    monkeypatch.setattr(results, "evaluate", evaluate)
    monkeypatch.setattr(results, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(results, "DEVICES_PER_CALL", 1)
    for name in ("slow", "quick"):
        selecting(name, name, expressions)

    selector_results([read_slice(device(uuid=uuid)) for uuid in "abc"], expressions)

    assert "quick" not in asked[4:]


def test_a_costly_selector_is_tried_once_and_fails_on_every_slice(monkeypatch):
    asked, expressions = [], {}

    def evaluate(expression, devices):
        asked.append(expression)
        if expression == "costly":
            raise results.TooCostlyError("it takes too much CPU time")
        return [True] * len(devices)

    monkeypatch.setattr(results, "evaluate", evaluate)
    monkeypatch.setattr(results, "DEVICES_PER_CALL", 1)
    slices = [read_slice(device(uuid=name), name=name) for name in "abc"]
    classes = [selecting(name, name, expressions) for name in ("costly", "cheap")]

    logged = verdicts(selector_results([*slices, *classes], expressions))

    assert sorted(asked) == ["cheap"] * 3 + ["costly"]
    assert [[logged[c.selectors[0], s.content] for s in slices] for c in classes] == [
        ["e"] * 3,
        ["1"] * 3,
    ]


def test_the_cache_evaluates_only_what_is_new_and_forgets_what_nothing_uses():
    cache = SelectorCache(expressions := {})
    old, new = (read_slice(device(uuid=uuid)) for uuid in "ab")
    kept, dropped = (selecting(name, name, expressions) for name in ("true", "false"))

    def evaluated(*objects):
        for each in objects:
            cache.put(each)
        while call := cache.next_call():
            cache.note(call[0], call[0].evaluate(call[1]))
        return verdicts(cache.take_new())

    assert len(evaluated(old, kept, dropped)) == 2
    cache.remove("DeviceClass", "false")
    assert evaluated(dropped, old.model_copy(update={"generation": 2})) == {}
    cache.remove("DeviceClass", "false")
    assert evaluated(new) == {(kept.selectors[0], new.content): "1"}
    assert verdicts(cache.take_all()) == {(kept.selectors[0], new.content): "1"}
    assert list(expressions.values()) == ["true"]
