"""From the engine's start to an expected one and a range, by how wrong it has been before."""

from headrace.core.projections.jobs import Job
from headrace.core.state import ClusterState


class Calibration:
    def __init__(self, state: ClusterState, *, learns: bool) -> None:
        pass

    def waits_ms(self, job: Job, simulated_ms: int) -> tuple[int, int, int]:
        return simulated_ms // 4, simulated_ms, simulated_ms * 3
