"""A random world whose GPUs are mostly DRA's, and whose watch of claims lags."""

from collections import Counter

import headrace_schemas as schemas
from headrace.core.engine.withdrawn_commands import Withdrawals
from headrace.simulation.claims import with_new_claims
from tests.core.dra import objects as dra
from tests.core.worlds.features import F
from tests.core.worlds.generator import UNFINISHED, RandomWorld
from tests.core.worlds.objects import NAMESPACE, edited

SHARED_CLAIMS = ("shared-0", "shared-1")


class ClaimWorld(RandomWorld):
    def __init__(self, seed, profile):
        self.claims = {}
        """As the API server has them."""
        self._unseen, self._known_pods, self._specs = [], set(), {}
        self._has_begun = False
        super().__init__(seed, profile)

    def put(self, *objects):
        objects = [*self._first_objects(), *(new for each in objects for new in self._as_dra(each))]
        known = {key for kind, key in self.objects if kind == "SelectorResults"}
        results = dra.selector_results(
            [*self.objects.values(), *objects, *self.claims.values()], known
        )
        super().put(*results, *objects)
        if self.make.sometimes(0.7) or F.RACES not in self.features:
            self._deliver()

    def drop(self, *objects):
        for each in objects:
            if each.collection == "ResourceClaim":
                self.claims.pop(each.key, None)
        super().drop(*objects)

    def tick(self, elapsed_ms):
        self._deliver()
        super().tick(elapsed_ms)

    def finish_commands(self):
        return any([super().finish_commands(), self._release(), self._deliver()])

    def _all_changes(self):
        return (
            *super()._all_changes(),
            (self._release, F.RACES, 6),
            (self._allocate_for_another, F.FOREIGN_PODS, 2),
            (self._taint, F.NODE_CHANGES, 1),
            (lambda: self._delete_one_of("ResourceSlice"), F.NODE_CHANGES, 0.5),
            (lambda: self.put(self._gpu_class()), F.SETTING_CHANGES, 1),
        )

    def _first_objects(self):
        if not self._has_begun:
            self._has_begun = True
            yield from (self._gpu_class(), *dra.CLASSES[1:])
            yield dra.resource_slice(None, [dra.device("nic-0")], "fabric", all_nodes=True)
            for name in SHARED_CLAIMS:
                self._write(edited(dra.claim(name), namespace=NAMESPACE))

    def _gpu_class(self):
        served = "nvidia.com/gpu" if self.make.sometimes(0.8) else None
        return edited(dra.CLASSES[0], extended_resource=served)

    def _as_dra(self, item):
        if item.collection == "Node" and item.cards and not item.name.endswith("1"):
            return [edited(item, cards=()), self._slice(item.name, len(item.cards))]
        if item.collection != "Pod" or item.node or item.uid in self._known_pods:
            return [item]
        make, needs, kind = self.make, item.needs, item.name.partition("-")[0]
        if needs.gpus and needs.gpus.milli == 1000 and make.sometimes(0.8):
            self._specs.setdefault(kind, self._spec(needs.gpus.count))
            entries = [schemas.PodClaim(entry="own", generated=True)]
            if item.namespace == NAMESPACE and make.sometimes(0.25):
                shared = schemas.PodClaim(entry="shared", claim=make.pick(*SHARED_CLAIMS))
                entries = make.pick([shared], [shared], [*entries, shared])
            item = edited(item, needs=edited(needs, gpus=None), resource_claims=tuple(entries))
        item, claims = with_new_claims(
            edited(item, extended_claim=None), {"own": self._specs.get(kind)}
        )
        self._known_pods.add(item.uid)
        for each in claims:
            self._write(each)
        return [item]

    def _slice(self, node, count):
        kinds = dra.partitionable, lambda i: [dra.shareable_gpu(i)], *[lambda i: [dra.gpu(i)]] * 3
        cards = [each for i in range(count) for each in kinds[(i + int(node[-1])) % 5](i)]
        return dra.resource_slice(node, [*cards, dra.device("channel-0", "channel")])

    def _spec(self, count):
        whole, part = dra.request(count=count), dra.request("gpu/part", of="mig")
        options = [
            [whole],
            [whole],
            [whole, dra.request("imex", of="channel")],
            [dra.request("mig", self.make.pick("profile=1g", "profile=2g"), of="mig")],
            [dra.request(capacity={"memory": 30})],
            [[edited(whole, name="gpu/whole"), part]],
            [dra.request("nic", of="nic")],
        ]
        return dra.claim("", *self.make.pick(*options)).spec

    def _write(self, claim, is_gone=False):
        self._unseen.append((claim, is_gone))
        self.claims[claim.key] = claim
        if is_gone:
            del self.claims[claim.key]

    def _deliver(self):
        unseen, self._unseen = self._unseen, []
        for claim, is_gone in unseen:
            if not is_gone:
                self.put(claim)
            elif ("ResourceClaim", claim.key) in self.objects:
                super().drop(claim)
        return bool(unseen)

    def _answer(self, command, succeeds):
        if succeeds and command.type == "BindPod" and command in self.state.open_commands():
            withdrawn = Withdrawals(self.state).cause(self.state.pods[command.pod], command)
            succeeds = not withdrawn and self._reserve(command)
        super()._answer(command, succeeds)

    def _reserve(self, bind):
        """As the binder, with all of the claims or none."""
        namespace, written = bind.pod.partition("/")[0], []
        for each in bind.claims or ():
            made = schemas.ResourceClaim(namespace=namespace, name=each.claim, uid=f"x-{bind.uid}")
            claim = self.claims.get(made.key) if each.uid else edited(made, owner_uid=bind.uid)
            wanted = schemas.Allocation(devices=each.devices, node_selector=each.node_selector)
            if claim is None or claim.allocation not in (None, wanted):
                if not (claim and each.replaces and set(claim.reserved_for) <= {bind.uid}):
                    return False
                claim = edited(claim, reserved_for=())
            consumers = tuple(dict.fromkeys((*claim.reserved_for, bind.uid)))
            written.append(edited(claim, allocation=wanted, reserved_for=consumers))
        fresh = [
            c for c in written if c.allocation != getattr(self.claims.get(c.key), "allocation", 0)
        ]
        for claim in written:
            self._write(claim)
        for claim in fresh:
            assert not self._overdrawn(claim), f"{claim.key} has a device that is not free"
        return True

    def _overdrawn(self, claim):
        """By sums of the test's own, over the API server's claims."""
        slices = self.all_of("ResourceSlice")
        published = {(each.pool, device.name): device for each in slices for device in each.devices}

        def amounts(result):
            device = published.get((result.pool, result.device))
            whole = 80 if result.consumed is None else result.consumed["memory"]
            sets = (device.consumes or {}).items() if device else ()
            drawn = {(result.pool, name, counter): 80 for name, each in sets for counter in each}
            return {(result.pool, result.device): whole} | drawn

        used = Counter()
        for result in (
            r for c in self.claims.values() if c.allocation for r in c.allocation.devices
        ):
            used.update(amounts(result))
        return any(used[key] > 80 for result in claim.allocation.devices for key in amounts(result))

    def _release(self):
        """As kube-controller-manager. Return whether anything had ended."""
        before, present = len(self._unseen), self.all_of("Pod")
        live = {pod.uid for pod in present if pod.phase in UNFINISHED}
        for claim in list(self.claims.values()):
            left = tuple(uid for uid in claim.reserved_for if uid in live)
            if claim.owner_uid and claim.owner_uid not in live:
                self._write(claim, is_gone=True)
            elif left != claim.reserved_for:
                kept = claim.allocation if left else None
                self._write(edited(claim, reserved_for=left, allocation=kept))
        return len(self._unseen) > before

    def _allocate_for_another(self):
        """By preference the very device of an open bind. The watch shows that at once."""
        binds = (each for each in self.state.open_commands() if each.type == "BindPod")
        wanted = [claim for bind in binds for claim in bind.claims or () if claim.devices]
        theirs = edited(dra.claim("theirs"), namespace=NAMESPACE)
        for each in self._one_of(wanted):
            self._write(edited(theirs, allocation=schemas.Allocation(devices=each.devices[:1])))
        if not wanted or self._overdrawn(self.claims[theirs.key]):
            self._write(theirs)
        self._deliver()

    def _taint(self):
        taint = schemas.Taint(key="ecc", effect="NoSchedule") if self.make.sometimes(0.6) else None
        self.put(schemas.DeviceTaintRule(name="r", uid="r", device="gpu-0", taint=taint))
