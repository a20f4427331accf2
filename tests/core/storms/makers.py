"""Random objects that use every feature, with so few names that they keep meeting."""

import random
from itertools import count

import headrace_schemas as schemas
from headrace_schemas import NEVER

NAMESPACE = "ns"
GROUPS = "PodGroup.scheduling.run.ai"
OWNERS = "ReplicaSet.apps"
NODES = ("n0", "n1", "n2", "n3")
LEAVES = ("q0", "q1", "q2")
PARENT = "top"
JOBS = tuple(f"g{index}" for index in range(8))
PRIORITIES = {"low": 25, "mid": 50, "high": 75, "firm": 100}
APPS = ("a", "b", "c")
CLAIMS = ("c0", "c1", "c2")
SUBGROUPS = ("x", "y")
FEATURES = (
    "subgroups",
    "topology",
    "budgets",
    "runtimes",
    "rules",
    "ports",
    "claims",
    "shares",
    "limits",
)
UNLIMITED = schemas.Allowance(quota=-1, limit=-1, weight_milli=1000)


class Maker:
    """Each seed leaves some features out, or they would mask one another."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.features = {each for each in FEATURES if self.chance.random() < 0.5}
        self.humble = False
        self._serials = count(1)

    def pick(self, *options):
        return self.chance.choice(options)

    def sometimes(self, odds, feature=None):
        return feature in (None, *self.features) and self.chance.random() < odds

    def fresh_identity(self):
        serial = next(self._serials)
        return {"uid": f"u{serial}", "created_ms": serial}

    def policy(self):
        return schemas.Policy(
            scheduler_names=self.pick(*[("headrace",)] * 12, ("headrace", "other"), ("other",)),
            placement=self.pick("binpack", "spread", "value"),
            evictions=self.sometimes(0.97),
            stale_gang_grace_ms=self.pick(NEVER, 0, 60_000),
            starvation_ms=self.pick(NEVER, 0, 20_000),
            max_moved_jobs=self.pick(0, 1, 16, 16),
            usage_window_ms=self.pick(None, None, 600_000),
        )

    def node(self, name):
        labels = {"host": name, "zone": self.pick("a", "a", "b"), "rack": self.pick("1", "2")}
        return schemas.Node(
            name=name,
            uid=name,
            labels=labels if self.sometimes(0.9) else {"host": name},
            allocatable={"cpu": self.pick(6000, 16_000), "pods": self.pick(4, 99, 99)},
            cards=(schemas.Card(),) * self.pick(2, 2, 3, 4, 4),
            cordoned=self.sometimes(0.08),
        )

    def queue(self, name):
        odd_parent = self.pick(*LEAVES) if self.sometimes(0.01) else None
        return schemas.Queue(
            name=name,
            uid=name,
            parent=odd_parent or (None if name == PARENT else self.pick(None, PARENT)),
            priority=self.pick(100, 100, 200),
            gpu=schemas.Allowance(
                quota=self.pick(0, 2000, 4000, 6000) * (3 if name == PARENT else 1),
                limit=self.pick(3000, 6000) if self.sometimes(0.5, "limits") else -1,
                weight_milli=self.pick(0, 1000, 2000),
            ),
            cpu=UNLIMITED,
            memory=UNLIMITED,
            preempt_min_runtime_ms=30_000 if self.sometimes(0.5, "runtimes") else None,
            reclaim_min_runtime_ms=30_000 if self.sometimes(0.5, "runtimes") else None,
        )

    def priority_class(self, name):
        value = PRIORITIES[name] if self.sometimes(0.8) else self.pick(*PRIORITIES.values())
        return schemas.PriorityClass(name=name, uid=name, value=value, preempts=self.sometimes(0.9))

    def topology(self):
        levels = ("zone", "rack") if self.sometimes(0.9) else ("rack",)
        return schemas.Topology(name="dc", uid="dc", levels=levels)

    def budget(self, app):
        amount = self.pick(
            {"allowed": 0}, {"allowed": 1}, {"min_available": "1"}, {"max_unavailable": "1"}
        )
        return schemas.DisruptionBudget(
            namespace=NAMESPACE, name=app, uid=app, selector=_selector(app), **amount
        )

    def storage(self):
        yield schemas.StorageClass(
            name="late", uid="late", waits_for_consumer=True, provisions=self.sometimes(0.5)
        )
        for name in CLAIMS:
            common = {"name": name, "uid": name, "storage_class": "late"}
            modes = (self.pick("ReadWriteOnce", "ReadWriteOnce", "ReadWriteOncePod"),)
            zone = schemas.Requirement(key="zone", operator="In", values=(self.pick("a", "b"),))
            reach = (schemas.NodeTerm(labels=(zone,)),)
            yield schemas.VolumeClaim(namespace=NAMESPACE, access_modes=modes, **common)
            yield schemas.Volume(access_modes=modes, available=True, affinity=reach, **common)

    def group(self, name):
        subgroups = tuple(
            schemas.Subgroup(name=each, min_member=self.pick(0, 1, 1, 2), topology=self._rule())
            for each in (SUBGROUPS if self.sometimes(0.5, "subgroups") else ())
        )
        return schemas.PodGroup(
            source=GROUPS,
            namespace=NAMESPACE,
            name=name,
            wishes=self._wishes(),
            min_member=self.pick(1, 1, 2, 2, 3),
            subgroups=subgroups,
            **self.fresh_identity(),
        )

    def owner(self, name):
        gang = schemas.Gang(min_member=2, leader_first=self.sometimes(0.5))
        return schemas.Workload(
            source=OWNERS,
            namespace=NAMESPACE,
            name=name,
            uid=name,
            wishes=self._wishes(),
            gang=gang if self.sometimes(0.3) else None,
        )

    def members(self, group):
        reference = schemas.Reference(collection=GROUPS, name=group.name)
        for part in group.subgroups or [schemas.Subgroup(name="", min_member=group.min_member)]:
            needs, app = self.needs(), self.pick(*APPS)
            for index in range(part.min_member + self.pick(0, 0, 1, 2)):
                leader = index == 0 and self.sometimes(0.3)
                membership = schemas.Membership(group=reference, subgroup=part.name, leader=leader)
                yield self._pod(f"{group.name}-{part.name}{index}", needs, app, membership)

    def lone_pod(self):
        name = self.pick(*APPS)
        owner = schemas.Owner(collection=OWNERS, name=name, uid=name)
        membership = schemas.Membership(owner=self.pick(None, owner), wishes=self._wishes())
        return self._pod(f"p{self.chance.randrange(24)}", self.needs(), name, membership)

    def needs(self):
        milli = self.pick(300, 600) if self.sometimes(0.4, "shares") else 1000
        cards = self.pick(0, 1, 1, 1, 1, 1, 2, 2, 3)
        claim = schemas.ClaimUse(name=self.pick(*CLAIMS))
        return schemas.Needs(
            requests={"cpu": self.pick(500, 500, 3000)},
            gpus=schemas.GpuRequest(count=cards, milli=milli) if cards else None,
            pod_rules=self._pod_rules() if self.sometimes(0.3, "rules") else None,
            host_ports=(schemas.HostPort(port=80),) if self.sometimes(0.3, "ports") else None,
            claims=(claim,) if self.sometimes(0.3, "claims") else None,
            gates=("wait",) if self.sometimes(0.04) else None,
        )

    def _pod(self, name, needs, app, membership):
        return schemas.Pod(
            namespace=NAMESPACE,
            name=name,
            scheduler_name="headrace",
            labels={"app": app},
            needs=needs,
            membership=membership,
            **self.fresh_identity(),
        )

    def _pod_rules(self):
        near = {"selector": _selector(self.pick(*APPS)), "topology_key": self.pick("host", "zone")}
        term = schemas.PodTerm(namespaces=(NAMESPACE,), **near)
        return self.pick(
            schemas.PodRules(affinity=(term,)),
            schemas.PodRules(anti_affinity=(term,)),
            schemas.PodRules(anti_affinity=(term,)),
            schemas.PodRules(spread=(schemas.Spread(max_skew=1, **near),)),
        )

    def _wishes(self):
        queue = self.pick(*LEAVES[:2] if self.humble else LEAVES)
        priority_class = "low" if self.humble else self.pick(*PRIORITIES)
        return schemas.Wishes(queue=queue, priority_class=priority_class, topology=self._rule())

    def _rule(self):
        if not self.sometimes(0.4, "topology"):
            return None
        required, preferred = self.pick(None, "zone", "rack"), self.pick(None, "rack")
        return schemas.TopologyRule(topology="dc", required=required, preferred=preferred)


def _selector(app):
    return (schemas.Requirement(key="app", operator="In", values=(app,)),)
