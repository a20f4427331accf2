"""Random nodes and requests for each device plugin, and the agents of MIG and MPS nodes."""

from collections import Counter

from tests.core.devices import gear

PLUGINS = ("plain", "time-slicing", "hami", "tke", "mig", "mps")


class RandomDevices:
    def __init__(self, make, plugins=None):
        self._make, pick = make, make.pick
        self._plugins = plugins or make.chance.sample(PLUGINS, pick(1, 1, 2, 3))
        self._plugin_of = {name: pick(*self._plugins) for name in make.gpus}
        self._instances = {name: [[] for _ in range(pick(1, 2))] for name in make.gpus}
        """For each card of a node that is partitioned on demand, its slices as [profile, user]."""

    def node(self, name):
        pick, count = self._make.pick, self._make.pick(2, 2, 2, 3)
        match self._plugin_of[name]:
            case "plain":
                node = gear.plain_node(name, count, pick(8000, 16_000))
            case "time-slicing":
                node = pick(gear.sliced_node(name, 2, 2), gear.plain_node(name, 2))
            case "hami":
                node = gear.hami_node(name, cards=[self.hami_card(name, i) for i in range(count)])
            case "tke":
                node = gear.tke_node(name, count, pick(8192, 16_384))
            case _:
                node = self._partitioned_node(name)
        if self._make.sometimes(0.03):
            return gear.gpu_node(name, (), node.dialect, gpu_problem="garbled")
        return node

    def needs(self):
        pick, ask = self._make.pick, gear.ask
        match pick(*self._plugins):
            case "plain":
                by_memory = gear.fraction(mib=pick(3000, 7000, 12_000), count=pick(1, 1, 2))
                return pick(gear.whole(pick(1, 2)), gear.fraction(pick(300, 500)), by_memory)
            case "time-slicing":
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

    def admit(self, node, pods):
        """As the kubelet, give each bound pod any free slices. Return the pods that got too few."""
        instances = [instance for card in self._instances[node] for instance in card]
        uids, rejected = {pod.uid for pod in pods}, []
        for instance in instances:
            instance[1] = instance[1] if instance[1] in uids else None
        admitted = {user for _, user in instances}
        for pod in pods:
            for wanted in () if pod.uid in admitted else pod.needs.slices or ():
                (profile,) = gear.profiles_of({wanted.resource: 1})
                free = [each for each in instances if each == [profile, None]]
                if len(free) < wanted.count:
                    rejected.append(pod)
                for instance in self._make.chance.sample(free, min(len(free), wanted.count)):
                    instance[1] = pod.uid
        return rejected

    def report(self, node):
        """The node with the slices that it has now."""
        seen = self._partitioned_node(node.name)
        allocatable = seen.allocatable | {name: node.allocatable[name] for name in ("cpu", "pods")}
        return node.model_copy(update={"cards": seen.cards, "allocatable": allocatable})

    def repartition(self, command):
        """Return whether it could be done without deleting a slice that is in use."""
        cards = self._instances[command.node]
        wanted = [Counter(gear.profiles_of(geometry)) for geometry in command.cards]
        kept = [[instance for instance in card if instance[1]] for card in cards]
        if not all(_counts(a) <= b for a, b in zip(kept, wanted, strict=True)):
            return False
        for card, used, geometry in zip(cards, kept, wanted, strict=True):
            card[:] = used + [[profile, None] for profile in (geometry - _counts(used)).elements()]
        return True

    def _partitioned_node(self, name):
        cards = [
            {p: (n, sum(i[0] == p and bool(i[1]) for i in card)) for p, n in _counts(card).items()}
            for card in self._instances[name]
        ]
        return (gear.mig_node if self._plugin_of[name] == "mig" else gear.mps_node)(name, *cards)

    def hami_card(self, node, index):
        fault = "unhealthy" if self._make.sometimes(0.05) else None
        mib, slots = self._make.pick(8000, 16_000, 16_000), self._make.pick(2, 10)
        return gear.hami_card(f"{node}-{index}", mib, slots=slots, numa=index % 2, fault=fault)


def _counts(instances):
    return Counter(profile for profile, _ in instances)
