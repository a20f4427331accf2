"""Record the export that holds this engine version to its decisions. See docs/contributing.md."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import long_logs
from headrace.core.engine.decide import ENGINE_VERSION
from headrace_schemas import FORMAT_VERSION, Policy
from tests.golden.recordings import GOLDEN

CURRENT = GOLDEN / f"format-{FORMAT_VERSION}-engine-{ENGINE_VERSION}.jsonl"

if __name__ == "__main__":
    with TemporaryDirectory() as folder, CURRENT.open("xb") as export:
        long_logs.ensure(log := Path(folder, "log.db"), 5, 500, Policy(placement="value"))
        command = [sys.executable, "-m", "headrace", "export", "--log", log]
        subprocess.run(command, stdout=export, check=True)
