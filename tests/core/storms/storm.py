"""A seeded cluster in which every object may change, and every command may fail or be late."""

import headrace_schemas as schemas
from headrace.simulation.cluster import Simulation
from tests.core.fold import stories
from tests.core.storms import makers


class Storm:
    maker = makers.Maker

    def __init__(self, seed):
        self.make = make = self.maker(seed)
        self.sim = Simulation(make.policy(), stories.START_MS, keep_log=True)
        self.state = self.sim.state
        self.objects = {}
        """What the informer last said, by collection and key."""
        self.commands = []
        self.put(*(each for kind in self._settings() for each in kind))
        # A cluster that is full of humble work, so that what follows has to evict.
        make.humble = True
        for _ in makers.JOBS:
            self._submit_group()
            self._submit_pod()
        self._schedule_all()
        make.humble = False

    def put(self, *objects):
        self.objects |= {(each.collection, each.key): each for each in objects}
        self.sim.create(objects)

    def drop(self, *objects):
        self.sim.delete([self.objects.pop((each.collection, each.key)) for each in objects])

    def pods(self):
        return [each for each in self.objects.values() if isinstance(each, schemas.Pod)]

    def disturb(self):
        weights = {
            self._submit_group: 9,
            self._submit_pod: 8,
            self._intrude: 1,
            self._edit_pod: 5,
            self._delete_pod: 3,
            self._let_one_exit: 8,
            self._edit_setting: 4,
            self._delete_setting: 1,
            self._report_outcome: 10,
            self._succeed_in_all: 4,
            self._relist: 1,
            self._change_policy: 1,
            self._tick: 6,
        }
        self.make.chance.choices(list(weights), list(weights.values()))[0]()

    def let_all_exit(self):
        """Return whether any pod was on its way out."""
        self._succeed_in_all()
        leaving = self._leaving()
        for pod in leaving:
            self._replace(pod)
        return bool(leaving)

    def _schedule_all(self):
        self.sim.schedule()

    def _settings(self):
        make = self.make
        yield [make.node(name) for name in makers.NODES]
        yield [make.priority_class(name) for name in makers.PRIORITIES]
        yield [make.owner(name) for name in makers.APPS]
        yield [make.group(name) for name in makers.JOBS]
        yield [make.topology()]
        if make.sometimes(0.9):
            yield [make.queue(name) for name in (makers.PARENT, *makers.LEAVES)]
        if "budgets" in make.features:
            yield [make.budget(app) for app in makers.APPS[:2]]
        if "claims" in make.features:
            yield list(make.storage())

    def _one_of(self, options):
        return [self.make.pick(*options)] if options else []

    def _submit_group(self):
        group = self.make.group(self.make.pick(*makers.JOBS))
        if self.make.sometimes(0.8):
            self.drop(*(pod for pod in self.pods() if pod.name.startswith(group.name)))
        self.put(group, *self.make.members(group))

    def _submit_pod(self):
        self.put(self.make.lone_pod())

    def _intrude(self):
        nominated = [node.name for node in self.state.allocations.rows if node.nominated]
        node_name = self.make.pick(*nominated or makers.NODES)
        self.put(edited(self.make.lone_pod(), scheduler_name="other", node=node_name))

    def _edit_pod(self):
        make = self.make
        for pod in self._one_of([each for each in self.pods() if each.phase in _UNFINISHED]):
            needs = pod.needs
            change = make.pick(
                {"phase": make.pick("Succeeded", "Failed")},
                {"terminating": True},
                {"labels": {"app": make.pick(*makers.APPS)}},
                {"needs": edited(needs, gates=None)},
                {"needs": edited(needs, requests=needs.requests | {"cpu": make.pick(500, 3000)})},
                {"node": pod.node or make.pick(*makers.NODES)},
            )
            self.put(edited(pod, **change))

    def _delete_pod(self):
        self.drop(*self._one_of(self.pods()))

    def _leaving(self):
        return [pod for pod in self.pods() if self.state.pods[pod.key].leaving]

    def _let_one_exit(self):
        for pod in self._one_of(self._leaving()):
            if self.make.sometimes(0.8):
                self._replace(pod)
            else:
                self.drop(pod)

    def _replace(self, pod):
        if self.make.sometimes(0.8):
            self.drop(pod)
        unborn = {"node": None, "phase": "Pending", "terminating": False, "started_ms": None}
        self.put(edited(pod, **unborn, portions=None, **self.make.fresh_identity()))

    def _edit_setting(self):
        self.put(self.make.pick(*self.make.pick(*self._settings())))

    def _delete_setting(self):
        self.drop(*self._one_of([o for o in self.objects.values() if o.collection != "Pod"]))

    def _report_outcome(self):
        for command in self._one_of(self.state.open_commands() + self.commands[-2:]):
            self._report(command, succeeds=self.make.sometimes(0.5))

    def _succeed_in_all(self):
        for command in self.state.open_commands():
            self._report(command, succeeds=True)

    def _report(self, command, succeeds):
        binds = isinstance(command, schemas.BindPod)
        which = {"command": command.id, "pod": command.pod}
        if not succeeds:
            outcome = (schemas.BindFailed if binds else schemas.EvictionFailed)(**which, cause="no")
        elif binds:
            outcome = schemas.BindSucceeded(**which, node=command.node)
        else:
            outcome = schemas.EvictionSucceeded(**which)
        was_open = command in self.state.open_commands()
        stories.append(self.sim, schemas.EventBatch(time_ms=self.sim.now_ms, events=(outcome,)))
        if succeeds and was_open and self.make.sometimes(0.7):
            pod = self.objects["Pod", command.pod]
            if binds:
                now_ms = self.sim.now_ms
                bound = {"node": command.node, "portions": command.portions}
                self.put(edited(pod, **bound, phase="Running", started_ms=now_ms))
            else:
                self.put(edited(pod, terminating=True))

    def _relist(self):
        kind = self.make.pick("Pod", "Node", "Queue", makers.GROUPS)
        for lost in self._one_of([key for key in self.objects if key[0] == kind]):
            del self.objects[lost]
        stories.relist(self.sim, kind, *(o for o in self.objects.values() if o.collection == kind))

    def _change_policy(self):
        self.sim.publish([schemas.PolicyChanged(policy=self.make.policy())])

    def _tick(self):
        stories.tick(self.sim, self.make.pick(500, 3000, 25_000, 70_000))


_UNFINISHED = ("Pending", "Running")


def edited(model, **changes):
    return model.model_copy(update=changes)
