"""A seeded history in which anything may land between a decision's basis and the decision."""

import random
from collections import Counter

from headrace.core.engine.decide import decide
from headrace_schemas import BindPod
from tests.core.fold import stories

NODE_NAMES = [f"n{i}" for i in range(4)]
POD_NAMES = [f"p{i}" for i in range(14)]
MAX_EVENTS_IN_FLIGHT = 4


class Turmoil:
    """`nodes` and `pods` are what the informer last said, kept apart from the core's own books."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.sim = stories.cluster(placement=self.chance.choice(["binpack", "spread", "value"]))
        self.nodes, self.pods, self.binds = {}, {}, []
        self.tally = Counter()
        for _ in NODE_NAMES:
            self._change_node()

    def round(self):
        """Returns the binds that the fold accepted."""
        self._submit()
        decision = decide(self.sim.state)
        for _ in range(self.chance.randint(0, MAX_EVENTS_IN_FLIGHT)):
            self._disturb()
        if decision is None:
            return []
        folded = stories.append(self.sim, decision)
        if self.chance.random() < 0.1:
            self.tally[stories.append(self.sim, decision).rejection] += 1
        binds = [command for command in folded.commands if isinstance(command, BindPod)]
        self.tally.update({folded.rejection: 1, "refused": len(folded.refused_groups)})
        self.tally["bound"] += len(binds)
        self.binds += binds
        return binds

    def _disturb(self):
        weights = {
            self._submit: 4,
            self._intrude: 3,
            self._delete_pod: 4,
            self._change_node: 2,
            self._delete_node: 1,
            self._report_outcome: 6,
            self._relist: 1,
            lambda: stories.tick(self.sim, self.chance.randint(-500, 3000)): 3,
            lambda: stories.claim(self.sim, "allocator"): 1,
        }
        self.chance.choices(list(weights), list(weights.values()))[0]()

    def _submit(self, **fields):
        gpus, milli = self.chance.choice([(0, 0), (1, 300), (1, 600), (1, 1000), (2, 1000)])
        made = stories.pod(
            self.chance.choice(POD_NAMES),
            gpus,
            milli,
            cpu=self.chance.choice([500, 3000]),
            uid=str(self.sim.state.chain.offset),
            priority=self.chance.randrange(3),
            **fields,
        )
        self.pods[made.key] = made
        self.sim.create([made])

    def _intrude(self):
        self._submit(scheduler_name="other", node=self.chance.choice(NODE_NAMES))

    def _change_node(self):
        name = self.chance.choice(NODE_NAMES)
        gpus, cpu = self.chance.randint(0, 4), self.chance.choice([4000, 8000])
        self.nodes[name] = stories.node(name, gpus, cpu)
        self.sim.create([self.nodes[name]])

    def _delete_pod(self):
        self.sim.delete(self._take_any(self.pods))

    def _delete_node(self):
        self.sim.delete(self._take_any(self.nodes))

    def _relist(self):
        self._take_any(self.pods)
        stories.relist(self.sim, "Pod", *self.pods.values())

    def _report_outcome(self):
        if self.binds:
            report = self.chance.choice([stories.succeed, stories.fail])
            report(self.sim, self.chance.choice(self.binds[-4:]))

    def _take_any(self, objects):
        return [objects.pop(self.chance.choice(list(objects)))] if objects else []


def turbulent_log(seed, rounds=60):
    turmoil = Turmoil(seed)
    for _ in range(rounds):
        turmoil.round()
    return turmoil.sim.log
