"""Input that is built to exhaust a reader is refused in one line, under a cap on memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from testbed.manifests import pod
from tests.cli.inputs import EXAMPLE, NODE_HEADER

MIB = 2**20
# The cap is set once everything is loaded, so that it measures the readers alone.
CAPPED = """
import io, json, resource, sys
from contextlib import redirect_stderr
import psutil
from headrace.cli.app import exit_status_of_command

def run(arguments):
    sys.argv[1:] = arguments
    with redirect_stderr(io.StringIO()) as errors:
        return exit_status_of_command(), errors.getvalue()

cases = json.load(sys.stdin)
for arguments in (["plan", "missing"], ["simulate", "--nodes", "missing", "--pods", "missing"]):
    run(arguments)
cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
results = {name: run(arguments) for name, arguments in cases.items()}
open("results.json", "w").write(json.dumps(results))
"""


def doubling(first, step):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {step.replace('@', f'*a{n}')}\n" for n in range(60)
    )


def deployment_of_large_pods():
    template = pod("a")
    template["spec"]["nodeSelector"] = {f"key{n}": "v" for n in range(5000)}
    spec = {"replicas": 99_999, "template": template}
    return yaml.safe_dump(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "a"}, "spec": spec}
    )


# A number stands for a sparse file of that size.
DOCUMENTS = {
    "huge": (600 * MIB, "over the limit"),
    "deep flow": ("a: " + "[" * 200_000, "nested deeper"),
    "deep block": ("- " * 100_000, "nested deeper"),
    "deep keys": ("? " * 100_000, "nested deeper"),
    "deep json": ('{"a":' * 40_000, "nested deeper"),
    "aliases": (doubling("[x]", "[@, @]"), "aliases expand"),
    "merges": (doubling("{x: 1}", "{<<: [@, @]}"), "aliases expand"),
    "long text": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 30_000}]", "aliases expand"),
}
TABLES = {
    "huge": (600 * MIB, "over the limit of 128 MiB"),
    "blank lines": (NODE_HEADER + "\n" * 30 * MIB, "lines"),
    "commas": ("," * 30 * MIB, "64 KiB a line"),
    "open quote": (NODE_HEADER + '\n"' + "some text\n" * MIB, "not valid CSV"),
}
READERS = {
    "manifest": ("plan",),
    "config": ("plan", str(EXAMPLE), "--config"),
    "mig": ("plan", str(EXAMPLE), "--mig-profiles"),
    "csv": ("simulate", "--pods", "pods.csv", "--nodes"),
}
CASES = {
    (reader, name): case
    for reader in READERS
    for name, case in (TABLES if reader == "csv" else DOCUMENTS).items()
} | {
    ("manifest", "replicas"): (deployment_of_large_pods(), "bytes, over the limit"),
    # Within every limit, and still too much.
    ("manifest", "dense"): ("[" + "{}," * 8 * MIB + "{}]", "not enough memory"),
    ("config", "endless"): (Path("/dev/zero"), "over the limit of 1 MiB"),
    ("csv", "endless"): (Path("/dev/zero"), "over the limit of 128 MiB"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    arguments = {"sound": ["plan", str(EXAMPLE)]}
    for (reader, name), (content, _) in CASES.items():
        file = content if isinstance(content, Path) else folder / f"{reader} {name}"
        if isinstance(content, str):
            file.write_text(content)
        elif isinstance(content, int):
            file.touch()
            os.truncate(file, content)
        arguments[f"{reader} {name}"] = [*READERS[reader], str(file)]
    subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(arguments),
        text=True,
        cwd=folder,
        check=True,
    )
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_it_is_refused_with_the_cause(results, case):
    status, said = results[" ".join(case)]

    assert (status, said.count("\n")) == (2, 1), said
    assert CASES[case][1] in said.replace(" ".join(case), "")


def test_the_cap_leaves_room_for_sound_input(results):
    assert results["sound"] == [0, ""]
