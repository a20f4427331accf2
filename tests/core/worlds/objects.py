"""Random objects as the informer would log them, with so few names that they keep meeting."""

from itertools import count
from random import Random

import headrace_schemas as schemas
from headrace_schemas import NEVER
from tests.core.fold.stories import START_MS
from tests.core.worlds.devices import RandomDevices
from tests.core.worlds.features import F
from tests.core.worlds.policies import MODELS, with_model

NAMESPACE = "ns"
NAMESPACES = (NAMESPACE, "other")
GROUPS = "PodGroup.scheduling.run.ai"
OWNERS = "ReplicaSet.apps"
PRIORITIES = {"p25": 25, "p50": 50, "p75": 75, "p100": 100}
APPS = ("a", "b", "c")
CLAIMS = ("c0", "c1", "c2")
ZONES = ("a", "a", "b")
UNLIMITED = schemas.Allowance(quota=-1, limit=-1, weight_milli=1000)


class RandomObjects:
    """A feature that is off draws no number, so adding one leaves the other seeds as they are."""

    def __init__(self, seed, features):
        self.chance, self.features = Random(seed), features
        self.low_priority_only = False
        self._serials = count(1)
        sizes = (2, 2, 2, 3) if F.DEVICE_PLUGINS in features else (2, 4, 4, 8)
        self.gpus = {f"n{i}": self.pick(*sizes) for i in range(self.chance.randint(2, 5))}
        """By node, as it was made."""
        self.parents = {}
        """By queue, as it was made."""
        self.devices = RandomDevices(self) if F.DEVICE_PLUGINS in features else None

    def pick(self, *options):
        return self.chance.choice(options)

    def sometimes(self, odds, feature=None):
        return (feature is None or feature in self.features) and self.chance.random() < odds

    def identity(self):
        serial = next(self._serials)
        # Old jobs are served in the order of arrival.
        since_ms = START_MS if F.TIME_LIMITS in self.features else 0
        return {"uid": f"u{serial}", "created_ms": since_ms + serial}

    def policy(self):
        fields = {
            "placement": self.pick("binpack", "spread", "value"),
            "starvation_ms": 60_000 if F.STARVATION in self.features else NEVER,
        }
        if F.SETTING_CHANGES in self.features:
            fields |= {
                "scheduler_names": self.pick(
                    *[("headrace",)] * 12, ("headrace", "other"), ("other",)
                ),
                "evictions": self.sometimes(0.97),
                "stale_gang_grace_ms": self.pick(NEVER, 0, 60_000),
                "starvation_ms": self.pick(0, 20_000) if F.STARVATION in self.features else NEVER,
                "max_moved_jobs": self.pick(0, 1, 16, 16),
                "usage_window_ms": self.pick(None, None, 600_000),
                "hami_scoring": self.pick("2.10", "classic"),
            }
        return schemas.Policy(**fields)

    def node(self, name):
        labels, room, gpus = {"host": name}, {"cpu": 12_000, "pods": 110}, self.gpus[name]
        if self.features & (F.TOPOLOGY | F.NODE_RULES | F.POD_RULES | F.VOLUMES) and self.sometimes(
            0.9
        ):
            labels |= {"zone": self.pick(*ZONES), "rack": self.pick("1", "2")}
        if self.sometimes(0.3, F.NODE_RULES):
            room["pods"] = 4
        if self.sometimes(0.4, F.NODE_CHANGES):
            room["cpu"], gpus = self.pick(4000, 6000, 16_000), self.chance.randint(0, 4)
        taints = ()
        if self.sometimes(0.2, F.NODE_RULES):
            taints = (
                schemas.Taint(key="spot", effect=self.pick("NoSchedule", "PreferNoSchedule")),
            )
        if self.devices:
            node = self.devices.node(name)
        else:
            node = schemas.Node(name=name, uid=name, cards=(schemas.Card(),) * gpus)
        rules = {"labels": labels, "taints": taints, "cordoned": self.sometimes(0.1, F.NODE_RULES)}
        node = edited(node, allocatable=node.allocatable | room, **rules)
        return with_model(node) if F.QUEUE_POLICIES in self.features else node

    def queue_tree(self):
        for index in range(self.chance.randint(2, 7)):
            self.parents[f"q{index}"] = self.pick(None, None, *self.parents)
            yield self.queue(f"q{index}")

    def queue(self, name):
        total = sum(self.gpus.values())
        quota, limit, cpu = self.chance.randint(0, total // 2), -1, UNLIMITED
        if F.LIMITS in self.features:
            limit = self.pick(-1, -1, 1000 * self.chance.randint(1, total))
        if self.sometimes(0.3, F.CPU_QUOTAS):
            cpu = schemas.Allowance(quota=self.pick(0, 2000, 8000), limit=-1)
        weight = self.chance.randint(0, 3)
        return schemas.Queue(
            name=name,
            uid=name,
            # Any other parent may close a cycle, or be a queue that has jobs.
            parent=self.pick(*self.parents)
            if self.sometimes(0.03, F.QUEUE_CHANGES)
            else self.parents[name],
            priority=self.pick(100, 100, 200),
            gpu=schemas.Allowance(quota=1000 * quota, limit=limit, weight_milli=1000 * weight),
            cpu=cpu,
            memory=UNLIMITED,
            preempt_min_runtime_ms=30_000 if self.sometimes(0.5, F.MIN_RUNTIMES) else None,
            reclaim_min_runtime_ms=30_000 if self.sometimes(0.5, F.MIN_RUNTIMES) else None,
        )

    def priority_class(self, name):
        odd = self.sometimes(0.2, F.SETTING_CHANGES)
        value = self.pick(*PRIORITIES.values()) if odd else PRIORITIES[name]
        preempts = not self.sometimes(0.1, F.SETTING_CHANGES)
        return schemas.PriorityClass(name=name, uid=name, value=value, preempts=preempts)

    def namespace(self, name):
        return schemas.Namespace(name=name, uid=name, labels={"team": self.pick("ml", "ops")})

    def topology(self):
        levels = ("zone", "rack") if self.sometimes(0.9) else ("rack",)
        return schemas.Topology(name="dc", uid="dc", levels=levels)

    def budget(self, app):
        amount = self.pick(
            {"allowed": 0}, {"allowed": 1}, {"min_available": "1"}, {"max_unavailable": "1"}
        )
        return schemas.DisruptionBudget(
            namespace=NAMESPACE, name=app, uid=app, selector=_selector("app", app), **amount
        )

    def storage(self):
        yield schemas.StorageClass(
            name="late", uid="late", waits_for_consumer=True, provisions=self.sometimes(0.5)
        )
        for name in CLAIMS:
            common = {"name": name, "uid": name, "storage_class": "late"}
            modes = (self.pick("ReadWriteOnce", "ReadWriteOnce", "ReadWriteOncePod"),)
            reach = (schemas.NodeTerm(labels=_selector("zone", self.pick(*ZONES))),)
            yield schemas.VolumeClaim(namespace=NAMESPACE, access_modes=modes, **common)
            yield schemas.Volume(access_modes=modes, available=True, affinity=reach, **common)

    def replica_set(self, name):
        gang = None
        if self.sometimes(0.3, F.POD_GROUPS):
            gang = schemas.Gang(min_member=2, leader_first=self.sometimes(0.5))
        wishes = self._wishes(self._leaf_queue(), self._priority_class())
        return schemas.Workload(
            source=OWNERS, namespace=NAMESPACE, name=name, uid=name, wishes=wishes, gang=gang
        )

    def pod_group(self, name):
        queue, minimum = self._leaf_queue(), self.pick(1, 1, 1, 2, 3)
        subgroups = tuple(
            schemas.Subgroup(
                name=each, min_member=self.pick(0, 1, 1, 2), topology=self._topology_rule()
            )
            for each in ("xy" if self.sometimes(0.5, F.SUBGROUPS) else ())
        )
        needed = None
        if self.sometimes(0.7, F.SPARE_SUBGROUPS):
            subgroups, needed = self._subgroup_tree(), self.pick(1, 2, 2, None)
        return schemas.PodGroup(
            source=GROUPS,
            namespace=NAMESPACE,
            name=name,
            wishes=self._wishes(queue, self._priority_class()),
            min_member=minimum,
            subgroups=subgroups,
            min_subgroups=needed,
            **self.identity(),
        )

    def _subgroup_tree(self):
        parent = self.pick(None, "zw")
        leaves = (
            schemas.Subgroup(
                name=name,
                min_member=self.pick(1, 1, 2),
                parent=parent if name in "zw" else None,
                topology=self._topology_rule(),
            )
            for name in "xyzw"
        )
        inner = [schemas.Subgroup(name=parent, min_subgroups=self.pick(1, None))] if parent else []
        return *inner, *leaves

    def members(self, group):
        reference = schemas.Reference(collection=GROUPS, name=group.name)
        owner = schemas.Owner(collection="StatefulSet.apps", name=group.name, uid=group.name)
        if self.sometimes(0.4, F.SINGLE_PODS):
            owner = None
        for part in group.subgroups or [schemas.Subgroup(name="", min_member=group.min_member)]:
            if any(each.parent == part.name for each in group.subgroups):
                continue
            needs, app = self.needs(), self._app()
            for index in range(part.min_member + self.pick(0, 0, 1, 3)):
                leader = index == 0 and self.sometimes(0.3, F.SUBGROUPS)
                membership = schemas.Membership(
                    group=reference, owner=owner, subgroup=part.name, leader=leader
                )
                name = f"{group.name}-{part.name}{index}"
                yield self._pod(name, needs, app, membership, group.wishes)

    def single_pod(self):
        app, wishes = self.pick(*APPS), self._wishes(self._leaf_queue(), self._priority_class())
        owner = self.pick(None, schemas.Owner(collection=OWNERS, name=app, uid=app))
        membership = schemas.Membership(owner=owner, wishes=wishes)
        pod = self._pod(f"p{self.chance.randrange(16)}", self.needs(), app, membership, wishes)
        elsewhere = not owner and self.sometimes(0.6, F.NAMESPACES)
        return edited(pod, namespace=NAMESPACES[1]) if elsewhere else pod

    def foreign_pod(self, node):
        if F.SINGLE_PODS in self.features:
            pod = self.single_pod()
        else:
            needs = schemas.Needs(gpus=schemas.GpuRequest(count=1))
            pod = schemas.Pod(
                namespace=NAMESPACE, name="", scheduler_name="", needs=needs, **self.identity()
            )
            pod = edited(pod, name=f"foreign-{pod.uid}")
        return edited(pod, scheduler_name="other", node=node, priority=self.pick(-1, -1, 0))

    def needs(self):
        cards, cores = self.pick(0, 1, 1, 1, 2, 2, 4), self.pick(1, 1, 4)
        milli = self.pick(300, 600) if self.sometimes(0.4, F.FRACTIONS) else 1000
        needs = schemas.Needs(gpus=schemas.GpuRequest(count=cards, milli=milli) if cards else None)
        if self.devices:
            needs = self.devices.needs()
        claims = None
        if self.sometimes(0.3, F.VOLUMES):
            claims = (schemas.ClaimUse(name=self.pick(*CLAIMS)),)
        return edited(
            needs,
            requests=needs.requests | {"cpu": 1000 * cores},
            host_ports=(schemas.HostPort(port=80),) if self.sometimes(0.3, F.HOST_PORTS) else None,
            claims=claims,
            gates=("wait",) if self.sometimes(0.08, F.NODE_RULES) else None,
            **self.placement_rules(),
        )

    def placement_rules(self):
        if self.sometimes(0.4, F.QUEUE_POLICIES):
            selector = _selector("model", self.pick(*MODELS[: len(self.gpus)]))
            return {"node_rules": schemas.NodeRules(selector=selector)}
        return {
            "node_rules": self._node_rules() if self.sometimes(0.2, F.NODE_RULES) else None,
            "pod_rules": self._pod_rules() if self.sometimes(0.5, F.POD_RULES) else None,
        }

    def _pod(self, name, needs, app, membership, wishes):
        return schemas.Pod(
            namespace=NAMESPACE,
            name=name,
            scheduler_name="headrace",
            labels={"app": app},
            priority=PRIORITIES[wishes.priority_class],
            needs=needs,
            membership=membership,
            **self.identity(),
        )

    def _app(self):
        return self.pick(*APPS) if self.features & (F.BUDGETS | F.POD_RULES) else APPS[0]

    def _node_rules(self):
        return schemas.NodeRules(selector=_selector("zone", self.pick(*ZONES)))

    def _pod_rules(self):
        pods = {
            "selector": _selector("app", self.pick(*APPS)),
            "topology_key": self.pick("host", "zone"),
        }
        where = {"namespaces": (NAMESPACE,)}
        if self.sometimes(0.8, F.NAMESPACES):
            where = {"namespace_selector": _selector("team", "ml")}
        term = schemas.PodTerm(**pods, **where)
        preference = schemas.PodPreference(weight=self.pick(-1, 1), term=term)
        spread = schemas.Spread(max_skew=1, required=self.sometimes(0.6), **pods)
        return self.pick(
            schemas.PodRules(affinity=(term,)),
            *[schemas.PodRules(anti_affinity=(term,))] * 2,
            schemas.PodRules(preferences=(preference,)),
            schemas.PodRules(spread=(spread,)),
        )

    def _leaf_queue(self):
        leaves = [name for name in self.parents if name not in self.parents.values()]
        # One is left empty at first, so that it has something to reclaim.
        return self.pick(*(self.low_priority_only and leaves[1:]) or leaves or [None])

    def _priority_class(self):
        return "p25" if self.low_priority_only else self.pick("p25", "p50", "p50", "p75", "p100")

    def _wishes(self, queue, priority_class):
        topology = self._topology_rule()
        limit_ms = self.pick(15_000, 50_000) if self.sometimes(0.3, F.RESERVATIONS) else None
        own_ms = self.pick(1_000, 90_000, 900_000) if self.sometimes(0.8, F.TIME_LIMITS) else None
        return schemas.Wishes(
            queue=queue,
            priority_class=priority_class,
            topology=topology,
            deadline_ms=limit_ms,
            time_limit_ms=own_ms,
        )

    def _topology_rule(self):
        if not self.sometimes(0.4, F.TOPOLOGY):
            return None
        required, preferred = self.pick(None, "zone", "rack"), self.pick(None, "rack")
        return schemas.TopologyRule(topology="dc", required=required, preferred=preferred)


def edited(model, **changes):
    return model.model_copy(update=changes)


def _selector(key, value):
    return (schemas.Requirement(key=key, operator="In", values=(value,)),)
