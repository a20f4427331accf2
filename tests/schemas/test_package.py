"""A consumer installs the models without the scheduler."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

READ = """
from importlib.metadata import distributions, version
from headrace_schemas import decode_record
print(decode_record(b'{"type":"Claimed","version":1,"role":"informer","owner":"a"}').owner)
print(version("headrace-schemas"), *(each.name.lower() for each in distributions()))
"""


def test_the_schemas_install_with_only_pydantic(tmp_path):
    uv, python = os.environ.get("UV", "uv"), tmp_path / "bin/python"
    subprocess.run([uv, "venv", "-q", f"--python={sys.executable}", tmp_path], check=True)
    folder = Path(__file__).parents[2] / "schemas"
    subprocess.run([uv, "pip", "install", "-q", f"--python={python}", folder], check=True)

    printed = subprocess.check_output([python, "-I", "-c", READ], cwd=tmp_path, text=True)

    owner, release, *installed = printed.split()
    assert (owner, release) == ("a", version("headrace"))
    assert "pydantic" in installed
    assert not {"headrace", "faust-streaming", "aiokafka", "numpy"}.intersection(installed)
