"""A storm on nodes of every dialect, whose pods ask for shares and slices."""

from unittest.mock import patch

import headrace_schemas as schemas
from headrace.simulation.partitioner import next_report
from tests.core.fold import stories
from tests.core.storms import makers
from tests.core.storms.storm import Storm

ONE, THREE, FOUR = (f"nvidia.com/mig-{name}" for name in ("1g.5gb", "3g.20gb", "4g.20gb"))
A100 = (
    schemas.MigProfile(resource=ONE, size=1, starts=range(7), max_count=7),
    schemas.MigProfile(resource=THREE, size=4, starts=(0, 4), max_count=2),
    schemas.MigProfile(resource=FOUR, size=4, starts=(0,), max_count=1),
)
MIG_MILLI = {ONE: 142, THREE: 428, FOUR: 571}
MPS_MIB = {"nvidia.com/gpu-4gb": 4096, "nvidia.com/gpu-10gb": 10_240}
DIALECTS = (None, "hami", "tke", "time-slicing", "nos-mig", "nos-mps")


class DeviceMaker(makers.Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.features |= {"limits"}
        self._dialects = dict(zip(makers.NODES, self.chance.sample(DIALECTS, 2) * 2, strict=True))

    def node(self, name):
        node, dialect = super().node(name), self._dialects[name]
        card = schemas.Card(
            memory_mib=self.pick(15_109, 15_109, 24_576),
            cores=100 if dialect in ("hami", "tke") else None,
            slots=self.pick(3, 10) if dialect == "hami" else None,
            milli=250 if dialect == "time-slicing" else None,
        )
        ids = [f"{name}-{i}" if dialect == "hami" else None for i in range(self.pick(1, 2, 2))]
        fields = {"dialect": dialect, "cards": [card.model_dump() | {"id": each} for each in ids]}
        if dialect == "nos-mig":
            fields |= {"partitioning": {"profiles": A100}, "slice_milli": MIG_MILLI}
        elif dialect == "nos-mps":
            fields |= {"partitioning": {"reserved_mib": 27}}
        return schemas.Node.model_validate(node.model_dump() | fields)

    def needs(self):
        needs, dialect = super().needs(), self._dialects[self.pick(*makers.NODES)]
        if dialect in ("nos-mig", "nos-mps"):
            resource = self.pick(*(MIG_MILLI if dialect == "nos-mig" else MPS_MIB))
            wanted = schemas.Slice(resource=resource, count=1, memory_mib=MPS_MIB.get(resource))
            requests = needs.requests | {resource: 1}
            changes = {"gpus": None, "slices": (wanted,), "requests": requests}
        elif dialect in ("hami", "tke") and self.sometimes(0.9):
            passing = [True] * (dialect == "hami" and self.sometimes(0.3))
            asks = [self._ask(each) for each in (*passing, *[False] * self.pick(1, 1, 2))]
            changes = {"gpus": schemas.GpuRequest(count=1, dialect=dialect, containers=asks)}
        elif dialect is None and self.sometimes(0.4):
            changes = {"gpus": schemas.GpuRequest(count=1, memory_mib=self.pick(4532, 9000))}
        else:
            changes = {}
        return needs.model_copy(update=changes)

    def _ask(self, passing):
        memory = self.pick({"memory_mib": 2048}, {"memory_mib": 8192}, {"memory_percent": 30})
        return schemas.ContainerGpus(count=1, cores=self.pick(10, 40), passing=passing, **memory)


class DeviceStorm(Storm):
    def __init__(self, seed):
        with patch.object(makers, "Maker", DeviceMaker):
            super().__init__(seed)

    def _report(self, command, succeeds):
        if not isinstance(command, schemas.PartitionNode):
            super()._report(command, succeeds)
            pod = self.objects.get(("Pod", command.pod))
            if getattr(command, "portions", None) and pod and pod.node == command.node:
                self.put(pod.model_copy(update={"portions": command.portions}))
            return
        which = {"command": command.id, "node": command.node}
        outcome = schemas.PartitionFailed(**which, cause="no")
        if succeeds:
            outcome = schemas.PartitionSucceeded(**which)
            self.put(*filter(None, [next_report(self.state.ledger.nodes[command.node])]))
        stories.append(self.sim, schemas.EventBatch(time_ms=self.sim.now_ms, events=(outcome,)))

    def _replace(self, pod):
        super()._replace(pod.model_copy(update={"portions": None}))
