"""A seeded cluster, in which everybody but the allocator is played at random."""

from collections import Counter

import headrace_schemas as schemas
from headrace.simulation.cluster import Simulation
from tests.core.fold import stories
from tests.core.worlds.features import F
from tests.core.worlds.objects import APPS, GROUPS, NAMESPACES, PRIORITIES, RandomObjects, edited
from tests.core.worlds.policies import random_policy
from tests.core.worlds.reservations import random_next_job, random_reservation

REUSED_JOB_NAMES = 8
GRACE_MS = 30_000
UNFINISHED = ("Pending", "Running")


class RandomWorld:
    def __init__(self, seed, profile):
        self.features = profile.features(seed)
        self.make = make = RandomObjects(seed, self.features)
        self.sim = Simulation(make.policy(), stories.START_MS, keep_log=True)
        self.state = self.sim.state
        self.objects = {}
        """What the informer last said, by collection and key, apart from the core's own books."""
        self.evictions = Counter()
        """By pod, how often it has exited after an eviction."""
        self.failovers = 0
        self._answered, self._jobs = [], 0
        self._changes = {
            c: weight for c, feature, weight in self._all_changes() if feature in self.features
        }
        if F.QUEUES in self.features and not make.sometimes(0.1, F.SETTING_CHANGES):
            self.put(*make.queue_tree())
        self.put(*map(make.node, make.gpus), *(each for kind in self._settings() for each in kind))
        if F.RACES | F.POD_GROUPS in self.features:
            self._fill()

    def put(self, *objects):
        self.objects |= {(each.collection, each.key): each for each in objects}
        self.sim.create(objects)

    def drop(self, *objects):
        self.sim.delete([self.objects.pop((each.collection, each.key)) for each in objects])

    def all_of(self, collection):
        return [each for (kind, _), each in self.objects.items() if kind == collection]

    def pods(self, *stages):
        """By name."""
        pods = sorted(self.all_of("Pod"), key=lambda pod: pod.key)
        return [pod for pod in pods if self.state.pods[pod.key].stage in stages]

    def tick(self, elapsed_ms):
        stories.tick(self.sim, elapsed_ms)

    def change(self):
        """One thing happens, of those that its features allow."""
        self.make.chance.choices(list(self._changes), list(self._changes.values()))[0]()
        self._run_node_agents(report=self.make.sometimes(0.5, F.DEVICE_PLUGINS))

    def overtake(self, decision):
        """A change lands before the decision does, often to one of its own pods or nodes."""
        make, steps = self.make, [step for group in decision.groups for step in group.steps]
        if not (steps and make.sometimes(0.25)):
            self.change()
            return
        step = make.pick(*steps)
        if hasattr(step, "node") and make.sometimes(0.7):
            self.put(make.pick(make.node, make.foreign_pod, make.foreign_pod)(step.node))
        elif pod := self.objects.get(("Pod", getattr(step, "pod", None))):
            make.pick(self.drop, self._exit, self._edit)(pod)

    def submit_wave(self):
        """A few jobs come, one may go, and time passes."""
        make = self.make
        for _ in range(make.chance.randint(1, 3)):
            self._submit_job()
        if make.sometimes(0.4):
            for pod in self._one_of(self.pods("bound")):
                self.drop(*self._members(pod.name.partition("-")[0]))
        for _ in range(3 if F.LOST_PODS in self.features else 0):
            self.change()
        self.tick(make.pick(1000, 40_000))

    def finish_commands(self):
        """Every open command succeeds. Return whether there was any news."""
        commands = self.state.open_commands()
        for command in commands:
            self._answer(command, succeeds=True)
        return self._run_node_agents(report=True) or bool(commands)

    def let_pods_exit(self):
        """Some of those that are leaving do, and are replaced. Return whether there were any."""
        leaving, chance = self._leaving(), self.make.chance
        for pod in chance.sample(leaving, chance.randint(1, len(leaving))) if leaving else ():
            self._exit(pod)
        return bool(leaving)

    def _all_changes(self):
        return (
            (self._submit_job, F.POD_GROUPS | F.RACES, 9),
            (self.submit_pod, F.SINGLE_PODS, 12),
            (self._add_foreign_pod, F.FOREIGN_PODS, 3),
            (self._edit_pod, F.POD_CHANGES, 4),
            (self._delete_pod, F.LOST_PODS, 4),
            (self._finish_pod, F.LOST_PODS, 1),
            (self._resize_gang, F.LOST_PODS | F.POD_GROUPS, 1),
            (self._make_pod_stuck, F.STUCK_PODS, 1),
            (self._edit_node, F.NODE_CHANGES, 3),
            (lambda: self._delete_one_of("Node"), F.NODE_CHANGES, 0.7),
            (self._edit_queue, F.QUEUE_CHANGES, 1),
            (lambda: self._delete_one_of("Queue"), F.QUEUE_CHANGES, 0.7),
            (self._edit_setting, F.QUEUE_POLICIES | F.QUEUE_CHANGES, 4),
            (self._edit_namespace, F.NAMESPACES, 7),
            (lambda: self._delete_one_of("Namespace"), F.NAMESPACES, 1),
            (self._edit_setting, F.SETTING_CHANGES, 3),
            (self._delete_setting, F.SETTING_CHANGES, 1),
            (self._change_policy, F.SETTING_CHANGES, 1),
            (self._let_one_exit, F.RACES, 8),
            (self._answer_one, F.RACES, 10),
            (self.finish_commands, F.RACES, 4),
            (self._relist, F.RACES, 1),
            (lambda: self.tick(self.make.pick(-500, 500, 3000, 25_000, 70_000)), F.RACES, 6),
            (lambda: self.tick(160_000), F.STUCK_PODS, 2),
            (self._fail_over, F.FAILOVERS, 4),
            (lambda: self.put(random_reservation(self)), F.RESERVATIONS, 4),
            (lambda: self._delete_one_of("Reservation"), F.RESERVATIONS, 0.5),
            (lambda: self.put(random_next_job(self)), F.NEXT_JOBS, 3),
            (lambda: self._delete_one_of("NextJob"), F.NEXT_JOBS, 0.5),
        )

    def _fill(self):
        """With work of low priority, so that what follows has to evict."""
        self.make.low_priority_only = True
        for _ in range(REUSED_JOB_NAMES):
            self._submit_job()
            self.submit_pod()
        self.make.low_priority_only = False
        self.sim.reserve()
        while self.finish_commands():
            self.sim.reserve()

    def _settings(self):
        make, features = self.make, self.features
        yield [make.priority_class(name) for name in PRIORITIES]
        if F.SINGLE_PODS in features:
            yield [make.replica_set(name) for name in APPS]
        if F.NAMESPACES in features:
            yield [make.namespace(name) for name in NAMESPACES]
        if F.TOPOLOGY in features:
            yield [make.topology()]
        if F.BUDGETS in features:
            yield [make.budget(app) for app in APPS[:2]]
        if F.VOLUMES in features:
            yield list(make.storage())
        if F.QUEUE_POLICIES in features and make.parents:
            named = [name for name in make.parents if make.sometimes(0.7)]
            yield [random_policy(make, name) for name in named or make.parents]
        if groups := self.all_of(GROUPS):
            yield [make.pod_group(make.pick(*groups).name)]

    def _one_of(self, options):
        return [self.make.pick(*options)] if options else []

    def _members(self, job):
        return [pod for pod in self.all_of("Pod") if pod.name.startswith(f"{job}-")]

    def _submit_job(self):
        make, name = self.make, f"j{self._jobs}"
        if self._jobs < REUSED_JOB_NAMES or F.POD_CHANGES not in self.features:
            self._jobs += 1
        else:
            name = f"j{make.chance.randrange(REUSED_JOB_NAMES)}"
            if make.sometimes(0.8):
                self.drop(*self._members(name))
        group = make.pod_group(name)
        self.put(group, *make.members(group))

    def submit_pod(self):
        self.put(self.make.single_pod())

    def _add_foreign_pod(self):
        """By preference where it takes the place of a nominated pod."""
        nominated = [self.state.pods[pod.key].node for pod in self.pods("waiting")]
        self.put(self.make.foreign_pod(self.make.pick(*nominated or self.make.gpus)))

    def _edit_pod(self):
        for pod in self._one_of(self.all_of("Pod")):
            self._edit(pod)

    def _edit(self, pod):
        make, needs = self.make, pod.needs
        if pod.phase in UNFINISHED:
            change = make.pick(
                {"terminating": True},
                {"labels": {"app": make.pick(*APPS)}},
                {"needs": edited(needs, gates=None, **make.placement_rules())},
                {"needs": edited(needs, requests=needs.requests | {"cpu": make.pick(500, 3000)})},
                {"node": pod.node or make.pick(*make.gpus)},
            )
            self.put(edited(pod, **change))

    def _delete_pod(self):
        pods = self.all_of("Pod") if F.POD_CHANGES in self.features else self.pods("bound")
        self.drop(*self._one_of(pods))

    def _finish_pod(self):
        pods = self.all_of("Pod") if F.POD_CHANGES in self.features else self.pods("bound")
        for pod in self._one_of([each for each in pods if each.phase in UNFINISHED]):
            self.put(edited(pod, phase=self.make.pick("Succeeded", "Succeeded", "Failed")))
            if self.make.sometimes(0.4):
                self.drop(pod)

    def _resize_gang(self):
        for group in self._one_of(self.all_of(GROUPS)):
            self.put(edited(group, min_member=self.make.chance.randint(1, 4)))

    def _make_pod_stuck(self):
        """Only such a pod has a deadline, and it never exits."""
        for pod in self._one_of(self.pods("bound")):
            deadline = {"deletion_ms": self.sim.now_ms + GRACE_MS, "grace_ms": GRACE_MS}
            self.put(edited(pod, terminating=True, **deadline))

    def _edit_node(self):
        self.put(self.make.node(self.make.pick(*self.make.gpus)))

    def _edit_queue(self):
        self.put(*map(self.make.queue, self._one_of(self.make.parents)))

    def _edit_namespace(self):
        self.put(self.make.namespace(self.make.pick(*NAMESPACES)))

    def _edit_setting(self):
        self.put(self.make.pick(*self.make.pick(*self._settings())))

    def _delete_setting(self):
        self._delete_one_of(self.make.pick(*self.make.pick(*self._settings())).collection)

    def _delete_one_of(self, collection):
        self.drop(*self._one_of(self.all_of(collection)))

    def _change_policy(self):
        self.sim.publish([schemas.PolicyChanged(policy=self.make.policy())])

    def _fail_over(self):
        self.failovers += 1
        stories.claim(self.sim, "allocator")

    def _relist(self):
        kind = self.make.pick("Pod", "Pod", "Node", "Queue", GROUPS)
        for lost in self._one_of(self.all_of(kind)):
            del self.objects[kind, lost.key]
        stories.relist(self.sim, kind, *self.all_of(kind))

    def _leaving(self):
        return [pod for pod in self.pods("terminating") if pod.deletion_ms is None]

    def _let_one_exit(self):
        for pod in self._one_of(self._leaving()):
            if self.make.sometimes(0.8):
                self._exit(pod)
            else:
                self.drop(pod)

    def _exit(self, pod):
        self.evictions[pod.key] += self.state.pods[pod.key].evicted
        is_foreign = pod.scheduler_name != "headrace"
        # A list may show the replacement without the deletion.
        if is_foreign or not self.make.sometimes(0.2, F.RACES):
            self.drop(pod)
        if not is_foreign:
            new = {"node": None, "phase": "Pending", "terminating": False, "started_ms": None}
            new |= self.make.identity()
            if F.POD_CHANGES not in self.features:
                new["created_ms"] = pod.created_ms
            self.put(edited(pod, **new, portions=None))

    def _answer_one(self):
        for command in self._one_of(self.state.open_commands() + self._answered[-2:]):
            self._answer(command, succeeds=self.make.sometimes(0.5))

    def _answer(self, command, succeeds):
        """As the binder. The watch may show the result too."""
        is_open = command in self.state.open_commands()
        self._answered.append(command)
        if command.type == "PartitionNode":
            succeeds = succeeds and is_open and self._repartition(command)
        outcome = _outcome(command, succeeds)
        stories.append(self.sim, schemas.EventBatch(time_ms=self.sim.now_ms, events=(outcome,)))
        if succeeds and is_open and self.make.sometimes(0.7, F.RACES):
            if command.type == "BindPod":
                bound = {"node": command.node, "portions": command.portions}
                pod = self.objects["Pod", command.pod]
                self.put(edited(pod, **bound, phase="Running", started_ms=self.sim.now_ms))
            elif command.type == "EvictPod":
                self.put(edited(self.objects["Pod", command.pod], terminating=True))

    def _repartition(self, command):
        self._run_node_agents(report=False)
        binding = (each for each in self.state.open_commands() if each.type == "BindPod")
        # The binder waits for the binds to that node.
        return all(each.node != command.node for each in binding) and self.make.devices.repartition(
            command
        )

    def _run_node_agents(self, report):
        """Return whether any node had news."""
        devices, news = self.make.devices, []
        for node in (each for each in self.all_of("Node") if each.partitioning) if devices else ():
            here = (pod for pod in self.state.pods.values() if pod.node == node.name)
            bound = [self.objects["Pod", p.key] for p in here if not (p.nominated or p.command)]
            for pod in devices.admit(node.name, bound):
                self.put(edited(pod, node=node.name, phase="Failed"))
            if report and (reported := devices.report(node)) != node:
                news.append(reported)
        self.put(*news)
        return bool(news)


def _outcome(command, succeeds):
    which = {"command": command.id} | ({} if succeeds else {"cause": "no"})
    match command.type, succeeds:
        case "BindPod", True:
            return schemas.BindSucceeded(**which, pod=command.pod, node=command.node)
        case "BindPod", False:
            return schemas.BindFailed(**which, pod=command.pod)
        case "EvictPod", _:
            kind = schemas.EvictionSucceeded if succeeds else schemas.EvictionFailed
            return kind(**which, pod=command.pod)
    kind = schemas.PartitionSucceeded if succeeds else schemas.PartitionFailed
    return kind(**which, node=command.node)
