"""The devices that one node would give a pod, or the reason that it has none.

Cards are chosen by the placement policy, and each container's shares by the scores of the
scheduler that the device plugin was written for: HAMi's or TKE's.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice
from operator import itemgetter
from typing import Literal

from headrace.core.ledger.device_model import (
    LOADED,
    MAX_CACHED,
    NO_DEVICES,
    NO_LOAD,
    DeviceAllocation,
    Load,
    Misfit,
    allocation_of_cards,
    allocation_of_shares,
    cards_in,
    load_of,
    serves,
)
from headrace.core.ledger.devices.partitioning import most_slices, slices_misfit
from headrace.core.ledger.mig_instances import (
    free_instances,
    instance_users,
    memory_needed,
    profiles_for,
)
from headrace.core.ledger.nodes import EMPTY, LATER, NOW, NodeState, View
from headrace.core.ledger.pods import PodState
from headrace.core.ledger.resources import NO_RULES, POD_SLOTS, Shape
from headrace_schemas.decisions import Constraint, Seat
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    WHOLE_CARD_CORES,
    WHOLE_CARD_MILLI,
    Card,
    CardKey,
    CardRules,
    ContainerGpus,
    Dialect,
    InstanceProfile,
    MigInstance,
    Portion,
)
from headrace_schemas.events import Policy
from headrace_schemas.objects import Node

# HAMi's scores are floats. Ours are integers, this many to one of its points.
SCORE_SCALE = 10**7
_POINTS_PER_TERM = 10
_EQUAL_WEIGHTS = (1000, 1000, 1000)
# Requests always name this type, and real cards never do.
_REQUESTED_TYPE = "NVIDIA"

_SHARE_TESTS: tuple[Constraint, ...] = ("GpuSlots", "GpuMemory", "GpuCores", "GpuExclusive")
_AGENTS = {"hami": "HAMi", "tke": "TKE's gpu-manager", "nos-mig": "nos", "nos-mps": "nos"}
# The same few recur, and validating one is slow.
_fraction = lru_cache(MAX_CACHED)(Portion)


def allocate_devices(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    """Slices that are never repartitioned are left to the count of the node's resources."""
    found = _gpus(node, shape, policy, view) if shape.wants_gpus else NO_DEVICES
    if isinstance(found, Misfit):
        return found
    return _pod_slot_misfit(node, found.cards if shape.is_fraction else (), view) or found


def devices_at(node: NodeState, shape: Shape, step: Seat) -> DeviceAllocation:
    """What a decision's step has given."""
    if step.portions is not None:
        return allocation_of_shares(node.cards, step.portions)
    return (
        allocation_of_cards(node.cards, node.rates, shape, step.cards)
        if shape.wants_gpus or step.cards
        else NO_DEVICES
    )


def delivery(
    node: NodeState, pod: PodState
) -> tuple[Dialect | Literal["fraction"] | None, tuple[Portion, ...] | None]:
    """The dialect and the shares of the pod's bind command."""
    shape = pod.shape
    if shape.is_fraction:
        groups, shares = groups_by_card(node), []
        for index in pod.cards:
            whole = min(node.cards[index].memory_mib or 0, MAX_CARD_FIGURE)
            memory_mib = shape.card_mib or whole * shape.card_milli // WHOLE_CARD_MILLI or None
            shares.append(_fraction(card=index, card_id=groups.get(index), memory_mib=memory_mib))
        return "fraction", tuple(shares)
    if pod.allocation.portions or (shape.slices and node.partitioning):
        return node.dialect, pod.allocation.portions
    return None, None


def groups_by_card(node: NodeState) -> dict[int, str]:
    """The names under which another scheduler shares cards here."""
    named = [
        (pod.key, index, share.card_id)
        for pod in node.pods.values()
        if pod.portions and (pod.portions[0].card_id or len(pod.portions) > 1)
        for index, share in zip(pod.cards, pod.portions, strict=False)
        if share.card_id and (pod.shape.is_fraction or pod.shape.is_placeholder)
    ]
    return {index: group for _, index, group in sorted(named)}


def most_pods(node: NodeState, shape: Shape, policy: Policy, view: View) -> int:
    """At most how many such pods the node has GPUs for. Exact if one container asks for them."""
    if isinstance(allocate_devices(node, shape, policy, view), Misfit):
        return 0
    bounds = [MAX_CARD_FIGURE]
    if node.partitioning:
        bounds += (most_slices(node, each, view) // each.count for each in shape.slices)
    if shape.card_count and node.shares_by_container:
        bounds += (_most_shares(node, ask, shape, view) // ask.count for ask in shape.containers)
    elif shape.card_count:
        needed, free = _per_card(node, shape, view)
        bounds.append(sum(max(0, left) // needed for left in free) // shape.card_count)
    return min(bounds)


def _gpus(node: NodeState, shape: Shape, policy: Policy, view: View) -> DeviceAllocation | Misfit:
    if node.object and (misfit := _unsupported(node.object, shape)):
        return misfit
    if shape.slices and node.partitioning and (misfit := slices_misfit(node, shape.slices, view)):
        return misfit
    if not shape.card_count:
        return allocation_of_cards(node.cards, node.rates, shape, ())
    if not serves(node.dialect, shape):
        return Misfit("GpuDialect", shape.dialect or ("fraction" if shape.is_fraction else "whole"))
    if node.unreserved and view is not EMPTY:
        return Misfit("GpuUnreserved")
    if not node.shares_by_container:
        return _choose_cards(node, shape, policy, view)
    if shape.slices:
        return Misfit("GpuDialect", "mixed")
    if isinstance(shares := choose_shares(node, shape, policy, view), Misfit):
        return shares
    return _kubelets_refusal(node, shape, view) or allocation_of_shares(node.cards, shares)


def _unsupported(node: Node, shape: Shape) -> Misfit | None:
    if node.gpu_problem:
        return Misfit("GpuProblem")
    if node.single_replicas and any(each.several for each in shape.slices):
        return Misfit("GpuDialect", "several")
    if not node.unsupported_gpus:
        return None
    asked = [each.resource for each in shape.slices]
    if shape.card_count and not (shape.dialect or shape.is_fraction):
        asked.append("nvidia.com/gpu")
    for resource in node.unsupported_gpus:
        if resource in asked:
            agent = _AGENTS.get(node.dialect or "", "their device plugin")
            return Misfit("Other", f"whose {resource} is not supported beside {agent}")
    return None


def _choose_cards(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> DeviceAllocation | Misfit:
    if not shape.is_simple and (refusal := _refusal(node, shape)):
        return refusal
    if node.dialect == "nvidia-mps" and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuDialect", "several")
    needed, free = _per_card(node, shape, view)
    fitting = [index for index, left in enumerate(free) if left >= needed]
    if len(fitting) < shape.card_count or not node.has_gpus_in_all(shape, view):
        return _shortage(node, shape, view, free)
    # A pod that has to wait anyway takes the cards being vacated, and leaves the idle ones.
    if node.leaving:
        fitting.sort(key=cards_in(node.leaving).__contains__, reverse=True)
    # A pod's own order is one of nodes. Among a node's cards, the policy alone counts.
    fitting.sort(key=free.__getitem__, reverse=policy.placement == "spread")
    if shape.is_fraction and node.is_short_of_slots(view):
        fitting.sort(key=_reserved_cards(node.pods_in(view)).__contains__, reverse=True)
    chosen = tuple(sorted(fitting[: shape.card_count]))
    return allocation_of_cards(node.cards, node.rates, shape, chosen)


def _per_card(node: NodeState, shape: Shape, view: View) -> tuple[int, list[int]]:
    """What the pod needs of a card, and what each card has free in the same unit."""
    if shape.card_mib:
        return shape.card_mib, node.free_mib_per_card(view)
    return shape.card_milli, node.available(view).per_card


def _refusal(node: NodeState, shape: Shape) -> Misfit | None:
    """The kubelet may pick any card, so the pod's rules must hold for all of them."""
    if not all(accepts(shape.card_rules, card) for card in node.cards):
        return Misfit("GpuFilter")
    if shape.card_rules.one_numa_node and any(ask.count > 1 for ask in shape.containers):
        return Misfit("GpuNuma")
    if shape.card_mib and not all(card.memory_mib for card in node.cards):
        return Misfit("GpuDialect", "memory")
    return None


def _shortage(node: NodeState, shape: Shape, view: View, free: list[int]) -> Misfit:
    freest = sorted(free)[-shape.card_count :]
    if shape.card_mib:
        if len(freest) < shape.card_count or freest[0] >= shape.card_mib:
            return Misfit("Gpus")
        return Misfit("GpuMemory", "", shape.card_mib, max(0, freest[0]))
    least = 0 if shape.is_fraction else shape.card_milli
    usable = sum(min(left, shape.card_milli) for left in freest if left >= least)
    return Misfit("Gpus", "", shape.gpu_milli, min(usable, node.available(view).cards_milli))


def accepts(rules: CardRules, card: Card) -> bool:
    if rules is NO_RULES:
        return True
    model = (card.model or "").upper()
    return (
        (not rules.models or any(part in model for part in rules.models))
        and not any(part in model for part in rules.barred_models)
        and (not rules.ids or card.id in rules.ids)
        # Where the kubelet picks the card, it might pick a barred one.
        and not (rules.barred_ids and card.id in (None, *rules.barred_ids))
        and (not rules.modes or card.mode in rules.modes)
    )


def _pod_slot_misfit(node: NodeState, shared: Iterable[int], view: View) -> Misfit | None:
    """For a pod that would share these cards, or none. Each reservation pod takes a slot too.

    A node with no slot at all is left to the count of its resources.
    """
    if not (node.is_short_of_slots(view) and node.free(POD_SLOTS, view)):
        return None
    # A reservation goes with its last sharer, so later only the cards that are shared count.
    later = node.pods_in(LATER if view is NOW else view)
    moments = [[pod for pod in later if not pod.shape.is_placeholder]]
    if view is NOW:
        moments.append([pod for pod in node.pods.values() if not pod.nominated])
    for pods in moments:
        reserved = _reserved_cards(pods)
        others = sum(not pod.shape.is_placeholder for pod in pods)
        free = node.free(POD_SLOTS, EMPTY) - others - len(reserved)
        if (needed := 1 + len(set(shared) - reserved)) > free:
            return Misfit("ReservationSlot", "", needed, max(0, free))
    return None


def _reserved_cards(pods: Iterable[PodState]) -> set[int]:
    """Those that have a reservation pod, which keeps them from the kubelet, or are about to."""
    sharing = (pod for pod in pods if pod.shape.is_fraction or pod.shape.is_placeholder)
    return {index for pod in sharing for index in pod.cards}


def _kubelets_refusal(node: NodeState, shape: Shape, view: View) -> Misfit | None:
    """It counts devices over the whole node, whatever slots the plugin has registered."""
    if node.object is None or node.object.gpu_slots is None:
        return None
    pods = list(node.pods_in(view))
    running = sum(pod.shape.card_count for pod in pods if not pod.nominated)
    later = sum(pod.shape.card_count for pod in pods if pod.nominated or not pod.vacates)
    free = max(0, node.object.gpu_slots - max(running, later))
    return Misfit("GpuSlots", "", shape.card_count, free) if shape.card_count > free else None


def choose_shares(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    """HAMi's plugin gives a pod either shares of cards or MIG instances, never both."""
    in_mig_mode = [card for card in node.cards if card.profiles]
    if len(in_mig_mode) < len(node.cards) or not in_mig_mode:
        found = _choose_card_shares(node, shape, policy, view)
        accepted = any(accepts(shape.card_rules, card) for card in in_mig_mode)
        if not (isinstance(found, Misfit) and accepted):
            return found
    indexes = [index for index, card in enumerate(node.cards) if card.profiles]
    groups = [indexes]
    if shape.card_rules.one_numa_node and any(ask.count > 1 for ask in shape.containers):
        numas = sorted({card.numa or 0 for card in in_mig_mode})
        groups = [[i for i in indexes if (node.cards[i].numa or 0) == numa] for numa in numas]
    for group in groups:
        if not isinstance(found := _choose_instances(node, group, shape, policy, view), Misfit):
            return found
    anywhere = _choose_instances(node, indexes, shape, policy, view) if groups[1:] else found
    return anywhere if isinstance(anywhere, Misfit) else Misfit("GpuNuma")


def _choose_instances(
    node: NodeState, indexes: list[int], shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    """As in HAMi, a container's instances fill the best card before they take the next."""
    cards, rules, loads = node.cards, shape.card_rules, node.card_loads(view)
    taken = {index: node.taken_positions(index, view) for index in indexes}
    shares: list[Portion] = []
    wanted = instance_users(shape.containers, [card for card in cards if card.profiles])
    for first, instances in groupby(wanted, itemgetter(0)):
        ask = shape.containers[first]
        order = hami_order(cards, card_scores(cards, loads, ask, rules, policy), rules, policy)
        order, before = [index for index in order if index in taken], list(loads)
        # Memory is left to the profiles.
        one = ask.model_copy(update={"count": 1, "memory_mib": 0})
        passing = [i for i in order if not isinstance(pick(cards, before, [i], one, rules), Misfit)]
        for users in instances:
            asks = [shape.containers[position] for position in users]
            options = (
                (index, *option)
                for index in passing
                for option in _instance_options(
                    cards[index], profiles_for(asks, cards[index]), loads[index], taken[index]
                )
            )
            if (best := next(options, None)) is None:
                refusal = pick(cards, before, order, one, rules)
                return _no_instance(node, shape, asks, loads, taken, refusal, passing)
            index, profile, instance = best
            loads[index] = loads[index].plus(Load.of_instance(profile))
            taken[index].update(range(instance.start, instance.start + instance.size))
            for position, user in zip(users, asks, strict=True):
                share = _share(position, user, index, cards[index])
                shares.append(share.model_copy(update={"instance": instance}))
    return shares


def _instance_options(
    card: Card, profiles: Iterable[InstanceProfile], load: Load, taken: set[int]
) -> Iterator[tuple[InstanceProfile, MigInstance]]:
    """The best free place of each profile that has one."""
    for profile in profiles:
        after = load.plus(Load.of_instance(profile))
        if min(capacity_of(card).plus(after, -1)) >= 0:
            yield from ((profile, each) for each in islice(free_instances(profile, taken), 1))


def _no_instance(
    node: NodeState,
    shape: Shape,
    asks: list[ContainerGpus],
    loads: list[Load],
    taken: dict[int, set[int]],
    refusal: list[int] | Misfit,
    passing: list[int],
) -> Misfit:
    cards = node.cards
    usable = [i for i in taken if accepts(shape.card_rules, cards[i]) and not cards[i].fault]
    needed = {index: memory_needed(asks, cards[index]) for index in usable}
    largest = {
        i: max(
            (
                p.memory_mib
                for p, _ in _instance_options(cards[i], cards[i].profiles or (), loads[i], taken[i])
            ),
            default=0,
        )
        for i in usable
    }
    # A lack of room says more than the lack of cores or slots that comes with it.
    if isinstance(refusal, Misfit) and (not usable or any(needed[i] <= largest[i] for i in usable)):
        return refusal
    best = max(passing or usable, key=largest.__getitem__)
    return Misfit("GpuMemory", "instance", needed[best], largest[best])


def _choose_card_shares(
    node: NodeState, shape: Shape, policy: Policy, view: View
) -> list[Portion] | Misfit:
    cards, rules, before = node.cards, shape.card_rules, node.card_loads(view)
    # TKE's plugin knows nothing of nominations, and fails a pod that is not where it would put it.
    is_tke, running = node.dialect == "tke", None
    if (
        is_tke
        and LOADED in node.nominated
        and (view is NOW or (view is LATER and LOADED not in node.leaving))
    ):
        running = [Load.on(index, node.running()) for index in range(len(cards))]
    shares: list[Portion] = []
    # Init containers come last, so that they can reuse the cards that the pod has anyway.
    for position, ask in sorted(enumerate(shape.containers), key=lambda each: each[1].passing):
        beside = [s for s in shares if not (s.passing or (ask.passing and s.container > position))]
        loads = _with(before, beside)
        if is_tke:
            best_first = _tke_order(cards, loads)
        else:
            order = hami_order(cards, card_scores(cards, loads, ask, rules, policy), rules, policy)
            best_first = [index for index in order if not cards[index].profiles]
        if ask.passing:
            best_first.sort(key=lambda index: all(each.card != index for each in shares))
        if isinstance(picked := pick(cards, loads, best_first, ask, rules), Misfit):
            return picked
        if running and ask.cores < WHOLE_CARD_CORES:
            seen = _with(running, beside)
            picked = pick(cards, seen, _tke_order(cards, seen), ask, rules)
            if isinstance(picked, Misfit) or picked != pick(cards, loads, picked, ask, rules):
                return Misfit("GpuAgentChoice")
        shares += (_share(position, ask, index, cards[index]) for index in picked)
    return shares


def pick(
    cards: Sequence[Card],
    loads: Sequence[Load],
    best_first: list[int],
    ask: ContainerGpus,
    rules: CardRules,
) -> list[int] | Misfit:
    """The first cards that will do, or the test at which too few were left."""
    left = [index for index in best_first if accepts(rules, cards[index])]
    if len(left) < ask.count <= len(best_first):
        return Misfit("GpuFilter")
    accepted, left = left, [index for index in left if not cards[index].fault]
    if len(left) < ask.count <= len(accepted):
        return Misfit.of_faults(cards[index] for index in accepted)
    shortage, measured = None, {i: _needed_and_free(cards[i], loads[i], ask, rules) for i in left}
    for test, constraint in enumerate(_SHARE_TESTS):
        figures = {index: measured[index][test] for index in left}
        enough = len(left) >= ask.count
        left = [index for index, (needed, free) in figures.items() if needed <= free]
        if enough and len(left) < ask.count:
            free, needed = max((free, needed) for needed, free in figures.values() if needed > free)
            shortage = Misfit(constraint, "", needed, max(0, free))
    if len(left) < ask.count:
        whole = (ask.memory_mib, ask.memory_percent, ask.cores) == (None, 100, WHOLE_CARD_CORES)
        if shortage is None or whole:
            return Misfit("Gpus", "", ask.count * WHOLE_CARD_MILLI, len(left) * WHOLE_CARD_MILLI)
        return Misfit("GpuExclusive") if shortage.constraint == "GpuExclusive" else shortage
    if rules.one_numa_node:
        left = _on_one_numa_node(cards, left, ask.count)
    return left[: ask.count] or Misfit("GpuNuma")


def _needed_and_free(
    card: Card, load: Load, ask: ContainerGpus, rules: CardRules
) -> tuple[tuple[int, int], ...]:
    """For each of `_SHARE_TESTS`."""
    alone = rules.idle_only or ask.cores == card.cores == WHOLE_CARD_CORES
    return (
        (1, 1 if card.slots is None else card.slots - load.slots),
        (load_of(ask, card).memory_mib, (card.memory_mib or 0) - load.memory_mib),
        # A container that reserves no cores still needs some to be unreserved.
        (max(ask.cores, bool(card.cores)), (card.cores or 0) - load.cores),
        (int(alone), int(not load.slots)),
    )


def _on_one_numa_node(cards: Sequence[Card], best_first: list[int], count: int) -> list[int]:
    """Those of the first NUMA node that has enough of them, or none."""
    by_node: dict[int | None, list[int]] = {}
    for index in best_first:
        by_node.setdefault(cards[index].numa, []).append(index)
    known = (each for numa, each in by_node.items() if numa is not None or count == 1)
    return next((each for each in known if len(each) >= count), [])


def _most_shares(node: NodeState, ask: ContainerGpus, shape: Shape, view: View) -> int:
    loads, one, places = node.card_loads(view), ask.model_copy(update={"count": 1}), 0
    for index, card in enumerate(node.cards):
        if card.profiles:
            taken = node.taken_positions(index, view)
            if not card.fault and accepts(shape.card_rules, card):
                counts = (len(list(free_instances(p, taken))) for p in profiles_for([ask], card))
                places += max(counts, default=0)
        elif not isinstance(pick(node.cards, loads, [index], one, shape.card_rules), Misfit):
            figures = zip(capacity_of(card).plus(loads[index], -1), load_of(ask, card), strict=True)
            places += min((left // each for left, each in figures if left > 0 < each), default=1)
    return places


def _with(loads: list[Load], shares: list[Portion]) -> list[Load]:
    loads = list(loads)
    for each in shares:
        assert each.card is not None
        loads[each.card] = loads[each.card].plus(Load(1, each.cores, each.memory_mib or 0))
    return loads


def _share(position: int, ask: ContainerGpus, index: int, card: Card) -> Portion:
    return Portion(
        container=position,
        card=index,
        card_id=card.id,
        memory_mib=min(load_of(ask, card).memory_mib, MAX_CARD_FIGURE),
        cores=ask.cores,
        passing=ask.passing or None,
    )


def _tke_order(cards: Sequence[Card], loads: Sequence[Load]) -> list[int]:
    """The plugin's own, which it holds a share to: least free cores, then memory, then index."""
    return sorted(range(len(cards)), key=lambda i: capacity_of(cards[i]).plus(loads[i], -1)[1:])


def hami_order(
    cards: Sequence[Card], scores: Sequence[int], rules: CardRules, policy: Policy
) -> list[int]:
    """Card indexes, best first."""
    chain: tuple[CardKey, ...] = rules.card_order or (policy.hami_card_order,)
    numa_first = rules.one_numa_node or policy.hami_scoring == "classic"

    def rank(index: int) -> tuple[int, ...]:
        numa = cards[index].numa or 0
        keys = {"binpack": -scores[index], "spread": scores[index], "numa": -numa}
        if len(chain) > 1 or chain == ("numa",):
            return *(keys[key] for key in chain), -index
        if numa_first:
            return numa if chain == ("binpack",) else -numa, keys[chain[0]], index
        return keys[chain[0]], -numa, index

    return sorted(range(len(cards)), key=rank)


def card_scores(
    cards: Sequence[Card],
    loads: Sequence[Load],
    ask: ContainerGpus,
    rules: CardRules,
    policy: Policy,
) -> list[int]:
    classic = policy.hami_scoring == "classic"
    weights = rules.weights_milli or _EQUAL_WEIGHTS
    return [
        score(capacity_of(card), load.plus(anticipated(card, ask, classic)), weights)
        for card, load in zip(cards, loads, strict=True)
    ]


def anticipated(card: Card, ask: ContainerGpus, classic: bool) -> Load:
    """What a request adds to a card's use before that is scored, with HAMi's own oddities."""
    if not classic:
        return load_of(ask, card) if card.model == _REQUESTED_TYPE else NO_LOAD
    if ask.memory_mib is not None and ask.memory_percent == 100:
        return Load(ask.count, ask.cores, ask.memory_mib)
    return Load(ask.count, ask.cores, (card.memory_mib or 0) * (ask.memory_percent // 100))


def node_score(cards: Sequence[Card], loads: Sequence[Load]) -> int:
    return score(summed([capacity_of(card) for card in cards]), summed(loads))


def score(capacity: Load, used: Load, weights_milli: Sequence[int] = _EQUAL_WEIGHTS) -> int:
    if not all(capacity):
        return 0
    scale = _POINTS_PER_TERM * SCORE_SCALE // 1000
    terms = zip(used, capacity, weights_milli, strict=True)
    return sum(scale * weight * part // whole for part, whole, weight in terms)


def capacity_of(card: Card) -> Load:
    return Load(card.slots or 0, card.cores or 0, card.memory_mib or 0)


def summed(loads: Sequence[Load]) -> Load:
    return Load(*map(sum, zip(NO_LOAD, *loads, strict=True)))
