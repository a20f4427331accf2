"""A storm on a cluster that mixes every dialect, with agents that lag, fail and pick at random."""

from collections import Counter

import headrace_schemas as schemas
from tests.core.devices import gear
from tests.core.fold import stories
from tests.core.storms import makers
from tests.core.storms.storm import Storm, edited

FAMILIES = ("plain", "sliced", "hami", "tke", "mig", "mps")


class DeviceMaker(makers.Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.features -= {"claims", "rules"}
        self._families = self.chance.sample(FAMILIES, self.pick(1, 1, 2, 3))
        self._family_of = {name: self.pick(*self._families) for name in makers.NODES}
        self.instances = {name: [[] for _ in range(self.pick(1, 2))] for name in makers.NODES}
        """For each card of a node that is cut on demand, its slices as [profile, user]."""

    def node(self, name):
        usual, count = super().node(name), self.pick(2, 2, 2, 3)
        match self._family_of[name]:
            case "plain":
                node = gear.plain_node(name, count, self.pick(8000, 16_000))
            case "sliced":
                node = self.pick(gear.sliced_node(name, 2, 2), gear.plain_node(name, 2))
            case "hami":
                node = gear.hami_node(name, cards=[self._hami_card(name, i) for i in range(count)])
            case "tke":
                node = gear.tke_node(name, count, self.pick(8192, 16_384))
            case _:
                node = self.cut_node(name)
        if self.sometimes(0.03):
            node = gear.gpu_node(name, (), node.dialect, gpu_problem="garbled")
        allocatable = node.allocatable | usual.allocatable
        return edited(node, labels=usual.labels, cordoned=usual.cordoned, allocatable=allocatable)

    def cut_node(self, name):
        cards = [
            {p: (n, sum(i[0] == p and bool(i[1]) for i in card)) for p, n in _counts(card).items()}
            for card in self.instances[name]
        ]
        return (gear.mig_node if self._family_of[name] == "mig" else gear.mps_node)(name, *cards)

    def policy(self):
        return edited(super().policy(), hami_scoring=self.pick("2.10", "classic"))

    def queue(self, name):
        queue = super().queue(name)
        limit = queue.gpu.limit if queue.gpu.limit < 0 else queue.gpu.limit // 2
        return edited(queue, gpu=edited(queue.gpu, quota=queue.gpu.quota // 2, limit=limit))

    def needs(self):
        usual, own = super().needs(), self._gpu_needs(self.pick(*self._families))
        return edited(
            usual, gpus=own.gpus, slices=own.slices, requests=usual.requests | own.requests
        )

    def _gpu_needs(self, family):
        pick, ask = self.pick, gear.ask
        match family:
            case "plain":
                by_memory = gear.fraction(mib=pick(3000, 7000, 12_000), count=pick(1, 1, 2))
                return pick(gear.whole(pick(1, 2)), gear.fraction(pick(300, 500)), by_memory)
            case "sliced":
                return gear.whole(pick(1, 1, 2))
            case "hami":
                first = ask(pick(None, 3000, 7000), pick(0, 30, 60, 100), pick(1, 1, 2), 40)
                more = pick((), (), (ask(2000, 10),), (ask(7000, 50, passing=True),))
                rules = pick({}, {}, {"one_numa_node": True}, {"card_order": ("binpack",)})
                return pick(gear.whole(), *[gear.shares(*more, first, **rules)] * 4)
            case "tke":
                share = ask(pick(2048, 6144), pick(30, 60))
                containers = pick((share,), (share,), (share, share), (ask(None, 100, pick(1, 2)),))
                return gear.shares(*containers, dialect="tke")
            case "mig":
                profiles = "1g.5gb", "1g.5gb", "1g.5gb.me", "1g.10gb", "2g.10gb", "3g.20gb"
                return gear.slices(pick(*profiles, "4g.20gb", "7g.40gb"), pick(1, 1, 1, 2))
        return gear.slices(pick("4gb", "10gb", "16gb", "30gb"), pick(1, 1, 2))

    def _hami_card(self, node, index):
        fault = "unhealthy" if self.sometimes(0.05) else None
        mib, slots = self.pick(8000, 16_000, 16_000), self.pick(2, 10)
        return gear.hami_card(f"{node}-{index}", mib, slots=slots, numa=index % 2, fault=fault)


class DeviceStorm(Storm):
    maker = DeviceMaker

    def disturb(self):
        super().disturb()
        self._play_kubelets(reports=self.make.sometimes(0.5))

    def let_all_exit(self):
        self._play_kubelets(reports=True)
        return super().let_all_exit() | self._play_kubelets(reports=True)

    def _schedule_all(self):
        while self.sim.reserve() or self.state.open_commands():
            self.let_all_exit()

    def _play_kubelets(self, reports):
        """Return whether any node had news."""
        news = []
        for name, cards in self.make.instances.items():
            node = self.objects.get(("Node", name))
            if node and node.partitioning:
                self._admit_pods(name, [instance for card in cards for instance in card])
                if reports and (report := self._report_of(node)) != node:
                    news.append(report)
        self.put(*news)
        return bool(news)

    def _report_of(self, node):
        seen = self.make.cut_node(node.name)
        room = {name: node.allocatable[name] for name in gear.ROOM}
        return edited(node, cards=seen.cards, allocatable=seen.allocatable | room)

    def _admit_pods(self, name, instances):
        node = self.state.nodes[name]
        pods = {p.uid: p for p in node.pods.values() if not (p.nominated or p.command)}
        for instance in instances:
            instance[1] = instance[1] if instance[1] in pods else None
        for uid, pod in pods.items():
            for wanted in () if any(i[1] == uid for i in instances) else pod.shape.slices:
                (profile,) = gear.profiles_of({wanted.resource: 1})
                free = [each for each in instances if each == [profile, None]]
                if len(free) < wanted.count:
                    self.put(edited(self.objects["Pod", pod.key], node=name, phase="Failed"))
                for instance in self.make.chance.sample(free, min(len(free), wanted.count)):
                    instance[1] = uid

    def _report(self, command, succeeds):
        if not isinstance(command, schemas.PartitionNode):
            return super()._report(command, succeeds)
        self._play_kubelets(reports=False)
        which = {"command": command.id, "node": command.node}
        done = succeeds and command in self.state.open_commands() and self._cut(command)
        outcome = (
            schemas.PartitionSucceeded(**which)
            if done
            else schemas.PartitionFailed(**which, cause="no")
        )
        stories.append(self.sim, schemas.EventBatch(time_ms=self.sim.now_ms, events=(outcome,)))
        return None

    def _cut(self, command):
        """As the binder and the agent do, it waits for binds and keeps what is in use."""
        cards = self.make.instances[command.node]
        wanted = [Counter(gear.profiles_of(geometry)) for geometry in command.cards]
        kept = [[instance for instance in card if instance[1]] for card in cards]
        binding = any(pod.command for pod in self.state.nodes[command.node].pods.values())
        if binding or not all(_counts(a) <= b for a, b in zip(kept, wanted, strict=True)):
            return False
        for card, used, geometry in zip(cards, kept, wanted, strict=True):
            card[:] = used + [[profile, None] for profile in (geometry - _counts(used)).elements()]
        return True


def _counts(instances):
    return Counter(profile for profile, _ in instances)
