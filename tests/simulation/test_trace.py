import pytest

from headrace.errors import HeadraceError
from headrace.simulation import csv_tables
from headrace.simulation.trace import (
    PODS_PER_NODE,
    TracePod,
    gpu_milli,
    read_nodes,
    read_pods,
    resample,
)
from headrace_schemas import Card, GpuRequest, Needs, NodeRules, Requirement

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
CLEAN = HEADER + "a,12000,2,1,250,T4|A10,5,90\nb,500,0,0,0,T4,7,\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "trace.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def test_nodes(saved):
    text = "sn,cpu_milli,memory_mib,gpu,model\nn1,8000,1,2,T4\nn2,4000,1,0,\n"

    with_cards, without = read_nodes(saved(text))

    assert with_cards.allocatable == {"cpu": 8000, "memory": 2**20, "pods": PODS_PER_NODE}
    assert with_cards.cards == (Card(model="T4"),) * 2
    assert with_cards.labels == {"kubernetes.io/hostname": "n1", "nvidia.com/gpu.product": "T4"}
    assert (without.uid, without.cards) == ("n2", ())


def test_pods(saved):
    of_model = Requirement(key="nvidia.com/gpu.product", operator="In", values=("A10", "T4"))
    share = Needs(
        requests={"cpu": 12000, "memory": 2 * 2**20},
        gpus=GpuRequest(count=1, milli=250),
        node_rules=NodeRules(selector=(of_model,)),
    )

    assert read_pods(saved(CLEAN)) == [
        TracePod("a", share, 5, 90),
        TracePod("b", Needs(requests={"cpu": 500}), 7, None),
    ]


def test_times_are_optional_and_equal_rows_share_their_needs(saved):
    text = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1,1,8,1000\nb,1,1,8,1000\n"

    first, second = read_pods(saved(text))

    assert first.needs is second.needs
    assert (first.created_s, first.deleted_s) == (None, None)


FORMS = {
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace("12000", "12.000,00"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "titles": "Pods of March,,\n\n" + CLEAN.replace("cpu_milli", "CPU Milli") + ",,,\n# end\n",
    "empty column": CLEAN.replace("\n", ",\n"),
    "joined files": CLEAN.replace("\nb,", f"\n{HEADER}b,"),
    "thousands": CLEAN.replace("12000", '"12,000"'),
    "floats": CLEAN.replace("250", "250.0").replace("7,\n", "7.0,NaN\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(saved, form):
    assert read_pods(saved(FORMS[form])) == read_pods(saved(CLEAN))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("c,12.000,1,0,0,,,", 'column cpu_milli: "12.000" may have a thousands separator'),
        ("c,1.29E+07,1,0,0,,,", "lost digits"),
        ("c,-1,1,0,0,,,", 'column cpu_milli: "-1" is not a whole number'),
        ("c,1,,0,0,,,", 'column memory_mib: "" is no number'),
        ("c,1,1,0.5,500,,,", 'column num_gpu: "0.5"'),
        ("c,1,1,1,1001,,,", "from 0 to 1,000"),
        ("c,1,1,1,0,,,", "num_gpu is 1"),
        ("c,1,1,0,500,,,", "num_gpu is 0"),
        ("c,1,1,1,500,T4;A10,,", "Join them with |"),
        ("c,1,1,0,0,,9,8", "before the creation_time"),
        ("a,1,1,0,0,,,", "also on line 2"),
        ("Total,1,1,0,0,,,", "row of totals"),
        ("c,1,1", "has 3 cells"),
        ("c,12,000,1,0,0,,1,2", "has 9 cells"),
        ('"c,1,1,0,0,,,', "not valid CSV"),
    ],
)
def test_faulty_row_is_named(saved, row, cause):
    with pytest.raises(HeadraceError, match=r"trace\.csv, line 4") as refusal:
        read_pods(saved(f"{CLEAN}{row}\n"))

    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("num_gpu", "gpus"), "no header with the column num_gpu"),
        (CLEAN.replace("gpu_spec", "name"), "name appears twice"),
        (CLEAN.encode("utf-16"), "Save it as CSV in UTF-8"),
    ],
)
def test_faulty_file_is_refused(saved, content, cause):
    with pytest.raises(HeadraceError, match=cause):
        read_pods(saved(content))


def test_missing_file(tmp_path):
    with pytest.raises(HeadraceError, match="No such file"):
        read_nodes(tmp_path / "gone.csv")


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_FILE_BYTES"])
def test_size_limits(saved, monkeypatch, limit):
    monkeypatch.setattr(csv_tables, limit, 1)

    with pytest.raises(HeadraceError, match="over the limit"):
        read_pods(saved(CLEAN))


@pytest.mark.parametrize(
    ("right", "written"), [("gpu_spec", "gpuSpec"), ("deletion_time", "deleton_time")]
)
def test_a_misspelt_optional_column_is_refused(saved, right, written):
    with pytest.raises(HeadraceError, match=f'"{written.lower()}" is unknown. Name it {right} '):
        read_pods(saved(CLEAN.replace(right, written)))


LARGEST_MILLI = 2000
REQUESTS = [None, GpuRequest(count=1, milli=500), GpuRequest(count=2)]
PODS = [TracePod(f"p{i}", Needs(gpus=gpus), None, None) for i, gpus in enumerate(REQUESTS * 20)]
TOTAL_MILLI = 50_000


def names(pods):
    return [pod.name for pod in pods]


def test_seed_alone_only_shuffles():
    shuffled = names(resample(PODS, 42, None))

    assert shuffled != names(PODS)
    assert sorted(shuffled) == sorted(names(PODS))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target_milli", [5000, TOTAL_MILLI, 3 * TOTAL_MILLI])
def test_demand_ends_within_one_pod_of_the_target(seed, target_milli):
    arrivals = resample(PODS, seed, target_milli)

    assert target_milli - LARGEST_MILLI < sum(map(gpu_milli, arrivals)) <= target_milli
    assert len(set(names(arrivals))) == len(arrivals)


def test_copies_follow_the_whole_shuffled_trace():
    assert resample(PODS, 42, 2 * TOTAL_MILLI)[: len(PODS)] == resample(PODS, 42, None)


@pytest.mark.parametrize(("pods", "target_milli"), [([], 1), (PODS[:1], 1), (PODS, 10**12)])
def test_demand_out_of_reach(pods, target_milli):
    with pytest.raises(HeadraceError, match="cannot reach that demand"):
        resample(pods, 42, target_milli)
