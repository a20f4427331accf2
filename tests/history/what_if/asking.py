"""Writing a small history, and putting questions to a list of records."""

from contextlib import nullcontext

from headrace.history.what_if.rerun import what_if
from headrace.history.what_if.scenario import Scenario
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.simulation.cluster import Simulation
from headrace.simulation.objects import deletion
from headrace_schemas import Claimed, ObjectUpserted, Policy, SyncFinished, SyncStarted, Ticked
from tests.history.stored import no_progress, store

HOUR_S = 3600


class History(Simulation):
    def __init__(self, *objects, policy=None):
        super().__init__(policy or Policy(), HOUR_S * 1000, keep_log=True)
        self.at(0, *objects)

    def at(self, hours, *objects, gone=()):
        self.now_ms = round((1 + hours) * HOUR_S * 1000)
        upserts = [ObjectUpserted(object=each) for each in objects]
        self.publish([Ticked(), *map(deletion, gone), *upserts])
        self.schedule()

    def go_live(self):
        self.append(Message.of(Claimed(version=2, role="informer", owner="host-1")))
        self.publish([SyncStarted(kind="Topology"), SyncFinished(kind="Topology")])


async def ask(path, messages, since=None, until=None, question=None, **changes):
    if not path.exists():
        await store(path, messages)
    async with open_log(path) as log:
        scenario = Scenario(**changes)
        quietly = nullcontext(no_progress)
        return await what_if(log, scenario, since, until, lambda label: quietly, question)
