"""DRA in the simulation: the drivers, the claim controller, and what must hold of the claims."""

from collections.abc import Iterator
from itertools import count
from random import Random

from testbed import dra
from testbed.faults.loop import VirtualLoop
from testbed.faults.network import spread
from testbed.faults.referee import Referee, Violation
from testbed.faults.store import (
    CLAIMS,
    DRA_GPUS,
    ENDED,
    Change,
    Store,
    is_ours,
    merged,
    name_of,
    node_of,
    uid_of,
)
from testbed.manifests import GPU, Json

LINKS = 24
ATTACHED, BROKEN = "Attached", "Broken"
_SLICES = "resourceslices"
_STAMP = "headrace.io/bind"


def with_driver(node: Json) -> Json:
    """The node, with a DRA driver in the place of its device plugin."""
    gpus, gone = node["status"]["allocatable"][GPU], {GPU: None}
    status = {"allocatable": gone, "capacity": gone}
    return merged(node, {"metadata": {"annotations": {DRA_GPUS: gpus}}, "status": status})


def with_template(pod: Json) -> Json:
    """The pod, with a claim from a template in the place of its `nvidia.com/gpu`."""
    (container,) = pod["spec"]["containers"]
    gpus, gone = container["resources"]["limits"][GPU], {GPU: None}
    container = merged(container, {"resources": {"limits": gone, "requests": gone}})
    pod = merged(pod, {"metadata": {"annotations": {DRA_GPUS: gpus}}})
    return dra.claiming(
        merged(pod, {"spec": {"containers": [container]}}), dra.template(dra.claim("gpu"))
    )


def with_link(pod: Json, claim: Json) -> Json:
    entry = {"name": "link", "resourceClaimName": name_of(claim)}
    return merged(
        pod, {"spec": {"resourceClaims": [*pod["spec"].get("resourceClaims", ()), entry]}}
    )


def fabric() -> Json:
    """Links that every node reaches, and that the driver must attach before a pod is bound."""
    conditions = {"bindingConditions": [ATTACHED], "bindingFailureConditions": [BROKEN]}
    links = dra.resource_slice("fabric", LINKS, dra.CHANNELS, **conditions)
    return merged(links, {"spec": {"nodeName": None, "allNodes": True}})


class ClaimControllers:
    """Each looks again a while after any change, so none depends on having seen one."""

    def __init__(self, loop: VirtualLoop, chance: Random, store: Store) -> None:
        self._loop, self._chance, self._store = loop, chance, store
        self._numbers = count()
        self._is_due = False
        self.attaches = True
        self.failure_chance = 0.0
        store.create(dra.device_class(extendedResourceName=GPU))
        store.create(dra.device_class(dra.CHANNELS))
        store.observers.append(self._observe)

    def allocate(self, pod: Json, node: str, gpus: int) -> bool:
        """As another scheduler would, for a pod that it is about to bind."""
        claims = self._store.objects[CLAIMS].values()
        taken = {r["device"] for each in claims for r in dra.results(each) if r["pool"] == node}
        offered = self._store.objects[_SLICES].get(f"{node}-{dra.GPUS}")
        free = (
            [d["name"] for d in offered["spec"]["devices"] if d["name"] not in taken]
            if offered
            else []
        )
        if len(free) < gpus:
            return False
        results = [
            {"request": "gpu", "driver": dra.GPUS, "pool": node, "device": name}
            for name in free[:gpus]
        ]
        own = {"resource": "pods", "name": name_of(pod), "uid": uid_of(pod)}
        self._generate(pod, {"allocation": {"devices": {"results": results}}, "reservedFor": [own]})
        return True

    def _observe(self, change: Change) -> None:
        if change.resource in ("nodes", "pods", CLAIMS) and not self._is_due:
            self._is_due = True
            self._loop.after(spread(self._chance, 0.01, 1), self._reconcile)

    def _reconcile(self) -> None:
        store, self._is_due = self._store, False
        self._publish_slices()
        for pod in list(store.pods.values()):
            has_template = DRA_GPUS in pod["metadata"].get("annotations", {})
            if has_template and "resourceClaimStatuses" not in pod["status"]:
                self._generate(pod, {})
        live = {uid_of(pod) for pod in store.pods.values() if pod["status"]["phase"] not in ENDED}
        for claim in list(store.objects[CLAIMS].values()):
            self._release(claim, live)
        for claim in list(store.objects[CLAIMS].values()) if self.attaches else ():
            self._attach(claim)

    def _publish_slices(self) -> None:
        store, wanted = self._store, {"fabric-" + dra.CHANNELS: fabric()}
        for name, node in store.nodes.items():
            if gpus := node["metadata"].get("annotations", {}).get(DRA_GPUS):
                wanted[f"{name}-{dra.GPUS}"] = dra.resource_slice(name, int(gpus))
        for name, stored in list(store.objects[_SLICES].items()):
            if stored["spec"] != wanted.get(name, {}).get("spec"):
                store.remove(_SLICES, name)
        for name, manifest in wanted.items():
            if name not in store.objects[_SLICES]:
                store.create(manifest)

    def _generate(self, pod: Json, status: Json) -> None:
        name = f"{name_of(pod)}-gpu-{next(self._numbers)}"
        claim = dra.claim(name, int(pod["metadata"]["annotations"][DRA_GPUS]))
        owners = {"ownerReferences": [{"uid": uid_of(pod), "controller": True}]}
        self._store.create(merged(claim, {"metadata": owners, "status": status}))
        made = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": name}]}
        self._store.update("pods", name_of(pod), {"status": made})

    def _release(self, claim: Json, live: set[str]) -> None:
        reserved = claim.get("status", {}).get("reservedFor", [])
        left = [each for each in reserved if each["uid"] in live]
        if left != reserved:
            changes = {"status": {"reservedFor": left}}
            cleared = {"status": None, "metadata": {"finalizers": None}}
            self._store.update(CLAIMS, name_of(claim), changes if left else cleared)
        owners = claim["metadata"].get("ownerReferences", ())
        if not left and any(each["uid"] not in live for each in owners):
            self._store.remove(CLAIMS, name_of(claim))

    def _attach(self, claim: Json) -> None:
        awaited = [each for each in dra.results(claim) if "bindingConditions" in each]
        if awaited and "devices" not in claim["status"]:
            kind = BROKEN if self._chance.random() < self.failure_chance else ATTACHED
            reports = [
                each | {"conditions": [{"type": kind, "status": "True"}]} for each in awaited
            ]
            self._store.update(CLAIMS, name_of(claim), {"status": {"devices": reports}})


class ClaimReferee:
    def __init__(self, store: Store, referee: Referee) -> None:
        self._store, self._referee = store, referee
        self._allocated: dict[str, tuple[int, str | None]] = {}
        """By a claim's UID, the rank of its allocation in time, and the pool that wrote it."""
        self._ranks = count()
        store.observers.append(self._see_change)

    def _see_change(self, change: Change) -> None:
        _, resource, old, new, restored = change
        if resource == CLAIMS and new and dra.results(new) != dra.results(old or {}):
            self._see_allocation(new, restored)
        is_bind = resource == "pods" and old and node_of(new) and not node_of(old)
        if is_bind and is_ours(new) and not restored and not self._is_excused(name_of(new)):
            self._see_bind(new)

    def _see_allocation(self, claim: Json, restored: bool) -> None:
        # A restore undoes the marks that fence a paused binder, so it counts as another scheduler.
        is_ours = (
            self._store.serving and dra.results(claim) and not (restored or self._store.restarts)
        )
        pool = claim["metadata"]["annotations"][_STAMP].split("/")[1] if is_ours else None
        self._allocated[uid_of(claim)] = next(self._ranks), pool
        self._referee.counts["allocations"] += bool(pool)
        for rival in self._rivals(claim):
            if pool and self._allocated[uid_of(rival)][1] == pool:
                raise Violation(f"{name_of(claim)} was given a device of {name_of(rival)}")
            self._referee.counts["devices that another scheduler took first"] += 1

    def _see_bind(self, pod: Json) -> None:
        name, claims = name_of(pod), self._store.objects[CLAIMS]
        mine = [claims.get(each, {}) for each in dra.claim_names(pod)]
        results = [result for claim in mine for result in dra.results(claim)]
        (container,) = pod["spec"]["containers"]
        asked = pod["metadata"].get("annotations", {}).get(DRA_GPUS)
        asked = asked or container["resources"]["limits"].get(GPU, 0)
        if [each["pool"] for each in results if each["driver"] == dra.GPUS] != [node_of(pod)] * int(
            asked
        ):
            raise Violation(f"{name} was bound without its GPUs")
        for claim in mine:
            if uid_of(pod) not in dra.consumers(claim):
                raise Violation(f"{name} was bound without a reservation")
            if dra.FINALIZER not in claim["metadata"]["finalizers"]:
                raise Violation(f"{name} was bound, and {name_of(claim)} has no finalizer")
            reports = claim["status"].get("devices", [{"conditions": [{"type": ""}]}])
            is_attached = reports[0]["conditions"][0]["type"] == ATTACHED
            if "bindingConditions" in dra.results(claim)[0] and not is_attached:
                raise Violation(f"{name} was bound before its link was attached")
            for rival in self._rivals(claim):
                if self._allocated[uid_of(rival)] < self._allocated[uid_of(claim)]:
                    raise Violation(f"{name} was bound with a device of {name_of(rival)}")

    def _rivals(self, claim: Json) -> list[Json]:
        others = (each for each in self._store.objects[CLAIMS].values() if each is not claim)
        return [each for each in others if dra.doubled([claim, each])]

    def _is_excused(self, name: str) -> bool:
        return f"default/{name}" in self._referee.excused


def abandoned_claims(store: Store) -> Iterator[str]:
    bound = {uid_of(pod) for pod in store.pods.values() if node_of(pod)}
    claims = store.objects[CLAIMS].values()
    for claim in claims:
        if dra.results(claim) and not bound.issuperset(dra.consumers(claim) or [None]):
            yield f"{name_of(claim)} is allocated for a pod that is not bound"
    yield from (f"{device} is allocated twice" for device in dra.doubled(claims))
