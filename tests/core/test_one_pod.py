"""A newcomer can read the path of one pod from end to end."""

import sys
from pathlib import Path

from headrace import core
from headrace.simulation.objects import gpu_queue
from headrace_schemas import Membership, Wishes
from tests.core.fold.stories import cluster, node, pod

MAX_FILES = 25


def test_placing_one_pod_runs_through_few_files_of_the_core():
    in_team = Membership(wishes=Wishes(queue="team"))
    sim = cluster(node("n1", gpus=4), node("n2", gpus=4), gpu_queue("team", 4000))
    sim.create([pod("first", membership=in_team)])
    sim.schedule()
    called = set()

    sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename)))
    try:
        sim.create([pod("second", membership=in_team)])
        (bind,) = sim.cycle()
    finally:
        sys.setprofile(None)

    files = [file for file in called if file.is_relative_to(Path(core.__file__).parent)]
    assert bind.pod == "ns/second"
    assert {"fold.py", "decide.py", "decisions.py"} <= {file.name for file in files}
    assert len(files) <= MAX_FILES
