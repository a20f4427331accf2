import codecs
import json

import pytest
import yaml

from headrace.errors import HeadraceError
from headrace.kube.device_plugins.mig_models import BUILT_IN_MODELS, find_model, load_mig_models
from headrace_schemas import MigProfile, Partitioning, Slice
from tests.kube.device_plugins.readings import GPU, MIG, NOS, gpu_problem, nos_node, slim_node

A100 = ("mig", "NVIDIA-A100-SXM4-40GB", 40960)
V100 = ("mps", "Tesla-V100", 32768)
RESERVED = "headrace.io/mps-reserved-mib"
HALF = {"name": "1g.8gb+me", "memory_slices": 2, "starts": [2, 0], "max_count": 1, "base": False}
MODEL = {"product_labels": ["X9"], "compute_slices": 2, "memory_slices": 4, "profiles": [HALF]}


def test_mig_geometry_profiles_and_prices():
    status = {"0-3g.20gb-free": 1, "0-1g.5gb-used": 1, "0-1g.5gb-free": 2, "1-2g.10gb-free": 0}

    node = slim_node(nos_node(*A100, status, count=2))

    assert [card.slices for card in node.cards] == [
        (Slice(resource=MIG + "1g.5gb", count=3, used=1), Slice(resource=MIG + "3g.20gb", count=1)),
        (),
    ]
    assert (node.dialect, node.allocatable[MIG + "1g.5gb"]) == ("nos-mig", 3)
    assert node.partitioning.profiles[1] == MigProfile(
        resource=MIG + "1g.5gb.me",
        size=1,
        starts=range(7),
        max_count=1,
        base=False,
        media=True,
        fixed=True,
    )
    assert node.slice_milli.keys() == {each.resource for each in node.partitioning.profiles}
    assert sorted(node.slice_milli.values()) == [142, 142, 142, 285, 428, 571, 1000]


def test_a_profile_is_spelled_as_the_node_spells_it():
    node = slim_node(nos_node("mig", "NVIDIA-A100-80GB-PCIe", 81920, {"0-7g.79gb-free": 1}))

    assert node.partitioning.profiles[-1].resource == MIG + "7g.79gb"
    assert MIG + "7g.80gb" not in node.slice_milli


def test_unknown_model_keeps_its_instances():
    node = slim_node(nos_node("mig", "X9", 1, {"0-2g.9gb-free": 1}))

    assert (node.partitioning, node.slice_milli) == (Partitioning(), {MIG + "2g.9gb": 285})


@pytest.mark.parametrize(
    ("spec", "status", "settled"),
    [("2", "2", True), ("2", "1", False), ("2", None, False), (None, "1", True)],
)
def test_a_plan_is_settled_once_it_is_echoed(spec, status, settled):
    plans = {NOS + "spec-partitioning-plan": spec, NOS + "status-partitioning-plan": status}

    assert slim_node(nos_node(*A100, annotations=plans)).partitioning.settled is settled


@pytest.mark.parametrize(("annotations", "reserved_mib"), [({}, 27), ({RESERVED: "0"}, 0)])
def test_mps_slices_have_memory_and_the_server_its_own(annotations, reserved_mib):
    node = slim_node(nos_node(*V100, {"0-10gb-used": 1}, annotations=annotations))

    [card] = node.cards
    assert card.slices == (Slice(resource=f"{GPU}-10gb", count=1, used=1, memory_mib=10240),)
    assert (node.dialect, card.memory_mib, node.allocatable[f"{GPU}-10gb"]) == ("nos-mps", 32768, 1)
    assert node.partitioning == Partitioning(reserved_mib=reserved_mib)


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        (nos_node("hybrid", "A30", 1), 'gpu-partitioning is "hybrid"'),
        (nos_node("mig", None, 1), "gpu.product is missing"),
        (nos_node("mps", "T4", None), "gpu.memory is missing"),
        (nos_node(*A100, count=65), "from 1 to 64"),
        (nos_node(*A100, {"1-1g.5gb-free": 1}), "status-gpu-1-1g.5gb-free"),
        (nos_node(*A100, {"0-1g.5gb-idle": 1}), "status-gpu-0-1g.5gb-idle"),
        (nos_node(*A100, annotations={NOS + "status-gpu-0-10gb-free": "1"}), "no MIG slice"),
        (nos_node(*V100, annotations={NOS + "status-gpu-0-10gb-free": "-1"}), 'free is "-1"'),
        (nos_node(*V100, {"0-10gb-free": 1}, annotations={RESERVED: "1Gi"}), RESERVED),
    ],
)
def test_garbled_node_costs_only_the_gpus(raw, named):
    assert named in gpu_problem(raw)


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("A100-PCIE-40GB", "A100-40"),
        ("NVIDIA-A100-80GB-PCIe", "A100-80"),
        ("NVIDIA-H100-PCIe", "H100-80"),
        ("NVIDIA-H100-NVL", "H100-94"),
        ("NVIDIA-H200-NVL", "H200"),
        ("NVIDIA-GH200-480GB", None),
        ("NVIDIA-RTX-A3000", None),
    ],
)
def test_models_match_by_whole_words(product, name):
    assert find_model(product, BUILT_IN_MODELS) is BUILT_IN_MODELS.get(name)


@pytest.mark.parametrize(
    ("name", "dump"), [("m.yaml", yaml.safe_dump), ("m.json", lambda x: json.dumps(x, indent="\t"))]
)
def test_a_file_extends_and_overrides_the_models(tmp_path, name, dump):
    text = dump({"about": "", "models": {"mine": MODEL | {"product_labels": ["X9", "NVIDIA-A30"]}}})
    (tmp_path / name).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())

    models = load_mig_models(str(tmp_path / name))

    for product in ("NVIDIA-X9", "A30"):
        node = slim_node(nos_node("mig", product, 1), models)
        assert node.slice_milli == {MIG + "1g.8gb.me": 500}
        assert [(p.size, p.starts, p.media) for p in node.partitioning.profiles] == [
            (2, (0, 2), True)
        ]
    assert len(slim_node(nos_node(*A100), models).partitioning.profiles) == 7


def with_model(**changes):
    return yaml.safe_dump({"models": {"m": MODEL | changes}})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "models is missing"),
        ("[a]", "not one YAML mapping"),
        ("kind: Node", "models is missing"),
        ("models:\n  m: {}\n  m: {}", '"m" appears twice'),
        ("models:\n\tm:", "line 2"),
        ("- " * 3000, "nested deeper"),
        ("#" * 300_000, "limit of 256 KiB"),
        (with_model(product_labels=["NVIDIA"]), "product_labels"),
        (with_model(profiles=[HALF, HALF]), "different names"),
        (with_model(profiles=[HALF | {"name": "half"}]), 'models.m.profiles[0].name is "half"'),
        (with_model(profiles=[HALF | {"starts": [3]}]), "end within"),
        (with_model(profiles=[HALF | {"max_count": 3}]), "max_count"),
        (with_model(profiles=[HALF | {"bsae": False}]), 'base in the place of "bsae"'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, named):
    (tmp_path / "m.yaml").write_text(text)

    with pytest.raises(HeadraceError, match=r"m\.yaml") as refusal:
        load_mig_models(str(tmp_path / "m.yaml"))

    assert named in str(refusal.value)
