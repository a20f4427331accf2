from headrace.simulation.cluster import Simulation
from headrace.simulation.trace import TracePod
from headrace_schemas import GpuRequest, Needs, Policy
from tests.core.fold.stories import node


def traced(name, gpus, created_s=None, deleted_s=None):
    return TracePod(name, Needs(gpus=GpuRequest(count=gpus)), created_s, deleted_s)


def on_four_cards(mode, *pods):
    run = mode(
        Simulation(Policy(evictions=False)), [node("n1", gpus=4)], pods, lambda done, total: None
    )
    return [bind.pod.removeprefix("trace/") for bind in run.binds], run.figures
