"""A small, crowded cluster, and the things that its users and operators do to it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, product

from headrace.core.ledger.ledger import DEFAULT_POOL
from headrace.kube.objects.metadata import POOL_LABEL
from testbed import dra
from testbed.agents.hami import hami_node, hami_pod
from testbed.faults.claims import with_driver, with_link, with_template
from testbed.faults.room import card_count, gpus_of
from testbed.faults.store import QUEUE_LABEL, merged, name_of, node_of, pool_of, uid_of
from testbed.faults.world import World
from testbed.manifests import Json, node, pod
from testbed.sharing import member, pod_group, priority_class, queue

QUEUES = ("a", "b")
# All below 100: a job that cannot be preempted may rightly wait for quota beside free room.
PRIORITIES = {"low": 10, "usual": 50, "high": 90}
MAX_JOBS = 8
# Of gangs. 0 is a lone pod.
SIZES = (0, 0, 0, 0, 2, 3)
OWNED_CHANCE = 0.8
MIN_RUNTIMES_S = (0, 0, 0, 0, 6, 12)


class Workload:
    def __init__(self, world: World) -> None:
        self._world, self._store, self._chance = world, world.store, world.chance
        self._numbers = count()
        self._jobs: dict[str, list[str]] = {}
        chance = world.chance
        self._plain = [
            self.node(f"n{index}", gpus=chance.choice((2, 4)), cpu="8")
            for index in range(chance.choice((1, 1, 2, 2, 3)))
        ]
        self._shares = chance.random() < 0.35 and not world.claims
        world.create(*self._plain, *[hami_node("shared", cards=2)] * self._shares)
        for pool, letter in product(world.pools, QUEUES):
            self.add_queue(pool, letter)
        self._move_node()
        world.create(*(priority_class(name, value) for name, value in PRIORITIES.items()))

    def node(self, name: str, gpus: int, cpu: str) -> Json:
        manifest = node(name, gpus=gpus, cpu=cpu)
        return with_driver(manifest) if self._world.claims else manifest

    def add_queue(self, pool: str, letter: str) -> None:
        runtime = f"{self._chance.choice(MIN_RUNTIMES_S)}s"
        manifest = queue(
            f"{pool}-{letter}",
            quota=self._chance.randint(0, 4),
            preemptMinRuntime=runtime,
            reclaimMinRuntime=runtime,
        )
        self._world.create(merged(manifest, labelled(pool)))

    def back_up(self) -> Callable[[bool], None]:
        """Returns what restores it. Controllers keep what they want in the API server too."""
        backup, jobs, cluster = self._store.back_up(), dict(self._jobs), self._world.cluster
        wanted = dict(cluster.wanted)

        def restore(bump: bool) -> None:
            self._jobs, cluster.wanted = dict(jobs), dict(wanted)
            self._world.restore(backup, bump)

        return restore

    def fill(self) -> None:
        """With work that can be evicted, until it asks for about all the GPUs."""
        nodes, wanted = self._store.nodes.values(), self._world.cluster.wanted.values()
        gpus = sum(map(card_count, nodes))
        while len(self._jobs) < MAX_JOBS - 2 and sum(map(gpus_of, wanted)) < gpus:
            self.submit(self._chance.choice(("low", "usual")), (0, 0, 0, 2))

    def act(self) -> None:
        deeds = {
            self.submit: 6,
            partial(self.submit, "high", (0, 0, 0, 2)): 5,
            self._end_job: 2,
            self._delete_pod: 2,
            self._recreate_pod: 3,
            self._churn_node: 1,
            self._cordon: 1,
            self._change_quota: 1,
            self._move_node: 5 * (len(self._world.pools) - 1),
            self._move_job: 3 * (len(self._world.pools) - 1),
        }
        self._chance.choices(list(deeds), list(deeds.values()))[0]()

    def submit(self, priority: str | None = None, sizes: Sequence[int] = SIZES) -> None:
        if len(self._jobs) >= MAX_JOBS:
            self._end_job()
        chance, name = self._chance, f"j{next(self._numbers)}"
        # Most work goes where the nodes are.
        pool = chance.choice([*self._world.pools, *map(pool_of, self._store.nodes.values())])
        priority, in_queue = priority or chance.choice(list(PRIORITIES)), self._some_queue(pool)
        template = pod(name, gpus=chance.choice((1, 1, 2)), cpu=chance.choice("123"))
        if self._shares and chance.random() < 0.6:
            template = hami_pod(name, mib=chance.choice((4096, 8192, 12288)))
        if self._world.claims:
            template = self._with_claims(template, name)
        template = merged(template, {"spec": ranked(priority)})
        if chance.random() < OWNED_CHANCE:
            template = merged(template, {"metadata": {"ownerReferences": [self._owner(name)]}})
        if size := chance.choice(sizes):
            self._world.create(merged(pod_group(name, in_queue, size, priority), labelled(pool)))
            pods = [member(_named(template, f"{name}-{index}"), name) for index in range(size)]
        else:
            pods = [merged(template, labelled(pool, in_queue))]
        self._jobs[name] = [name_of(each) for each in pods]
        self._world.cluster.keep(*pods)

    def _with_claims(self, template: Json, job: str) -> Json:
        """Slices serve its GPUs either way. A link is shared by all of the job's pods."""
        if self._chance.random() < 0.7:
            template = with_template(template)
        if self._chance.random() < 0.3:
            self._world.create(link := dra.claim(f"{job}-link", driver=dra.CHANNELS))
            template = with_link(template, link)
        return template

    def _owner(self, name: str) -> Json:
        kind = {"apiVersion": "apps/v1", "kind": "StatefulSet"}
        owner = self._store.create(kind | {"metadata": {"name": name, "namespace": "default"}})
        return kind | {"name": name, "uid": uid_of(owner), "controller": True}

    def _some_queue(self, pool: str) -> str:
        queues = self._store.objects["queues"]
        names = [name for name, each in queues.items() if pool_of(each) == pool]
        return self._chance.choice(names or [f"{pool}-{QUEUES[0]}"])

    def _end_job(self) -> None:
        if self._jobs:
            self.end(self._chance.choice(list(self._jobs)))

    def end(self, job: str) -> None:
        names = self._jobs.pop(job, ())
        phases = {self._store.pods.get(name, {}).get("status", {}).get("phase") for name in names}
        succeeds = phases == {"Running"} and self._chance.random() < 0.5
        for name in names:
            del self._world.cluster.wanted[name]
            if succeeds:
                self._store.update("pods", name, {"status": {"phase": "Succeeded"}})
            elif name in self._store.pods:
                self._store.delete_pod(name)

    def _delete_pod(self) -> None:
        if name := self._some_pod():
            self._store.delete_pod(name)

    def _recreate_pod(self) -> None:
        """By force and at once, best of all while a bind may be on its way."""
        if name := self._some_pod(unbound=True) or self._some_pod():
            self._store.remove("pods", name)
            self._store.create(self._world.cluster.wanted[name])

    def _some_pod(self, unbound: bool = False) -> str | None:
        pods = self._store.pods
        names = [name for name in self._world.cluster.wanted if name in pods]
        if unbound:
            names = [name for name in names if not node_of(pods[name])]
        return self._chance.choice(names) if names else None

    def _churn_node(self) -> None:
        manifest = self._chance.choice(self._plain)
        if name_of(manifest) in self._store.nodes:
            self._store.remove("nodes", name_of(manifest))
        else:
            self._store.create(manifest)

    def _cordon(self) -> None:
        if nodes := self._store.nodes:
            name = self._chance.choice(list(nodes))
            cordoned = not nodes[name]["spec"].get("unschedulable")
            self._store.update("nodes", name, {"spec": {"unschedulable": cordoned}})

    def _change_quota(self) -> None:
        if queues := self._store.objects["queues"]:
            name = self._chance.choice(list(queues))
            self._store.update("queues", name, queue(name, quota=self._chance.randint(0, 6)))

    def _move_node(self) -> None:
        if nodes := self._store.nodes:
            pool = self._chance.choice(self._world.pools)
            self._store.update("nodes", self._chance.choice(list(nodes)), labelled(pool))

    def _move_job(self) -> None:
        """Only a lone pod, since a gang that is moved as it starts is in two pools."""
        if (name := self._some_pod(unbound=True)) in self._jobs:
            pool = self._chance.choice(self._world.pools)
            self._store.update("pods", name, labelled(pool, self._some_queue(pool)))


def ranked(priority: str) -> Json:
    """The API server's admission copies the value from the class."""
    return {"priorityClassName": priority, "priority": PRIORITIES[priority]}


def labelled(pool: str, in_queue: str | None = None) -> Json:
    labels = {POOL_LABEL: None if pool == DEFAULT_POOL else pool, QUEUE_LABEL: in_queue}
    return {"metadata": {"labels": labels}}


def _named(manifest: Json, name: str) -> Json:
    return merged(manifest, {"metadata": {"name": name}})
