"""QueuePolicies in a random world, and what must hold of them."""

from fnmatch import fnmatch

import headrace_schemas as schemas

MODELS = ("H100", "A100", "H100", "A10", "A100")
"""By the number in a node's name."""
_PATTERNS = ("H100", "A100", "H100", "A100", "A10*", "*100", "*")


def with_model(node):
    model = MODELS[int(node.name[1:])]
    cards = tuple(card.model_copy(update={"model": card.model or model}) for card in node.cards)
    return node.model_copy(update={"cards": cards, "labels": node.labels | {"model": model}})


def random_policy(make, name):
    total = sum(make.gpus.values())

    def gpus(odds, most):
        return 1000 * make.chance.randint(0, most) if make.sometimes(odds) else None

    patterns = sorted({make.pick(*_PATTERNS) for _ in range(make.pick(0, 1, 1, 2, 3))})
    models = (
        schemas.ModelAllowance(pattern=each, quota=gpus(0.8, total // 3), limit=gpus(0.3, total))
        for each in patterns
    )
    budget = schemas.Budget(gpu_hours_milli=make.pick(0, 20, 100, 10**6), per="day")
    closed = make.pick({"paused": True}, {"namespaces": ("other",)}, {"problem": "a typo"})
    return schemas.QueuePolicy(
        name=name,
        uid=name,
        models=tuple(models),
        limits={"cpu": make.pick(4000, 12_000)} if make.sometimes(0.2) else {},
        budget=budget if make.sometimes(0.25) else None,
        **(closed if make.sometimes(0.1) else {}),
    )


def assert_keeps_to_policies(world, pod, path, below):
    """Of a pod that has just got its place. `below` gives a queue's pods, each with its job."""
    for policy in filter(None, (world.objects.get(("QueuePolicy", name)) for name in path)):
        assert not any((policy.paused, policy.problem, policy.namespaces)), f"{pod.key} is let in"
        pods = below(policy.name)
        cpu = sum(each.needs.requests["cpu"] for each, _ in pods)
        assert cpu <= policy.limits.get("cpu", cpu), f"{pod.key} passes a limit on CPU"
        for bound in policy.models:
            held = [(p, s) for p, s in pods if p.charge_milli and _has(world, p, bound.pattern)]
            if own := [spec for each, spec in held if each.key == pod.key]:
                used = sum(each.charge_milli for each, _ in held)
                firm = sum(each.charge_milli for each, spec in held if not spec.preemptible)
                assert bound.limit is None or used <= bound.limit, f"{pod.key} passes {bound}"
                is_free = bound.quota is None or own[0].preemptible
                assert is_free or firm <= bound.quota, f"{pod.key} passes the quota of {bound}"


def _has(world, pod, pattern):
    node = world.objects.get(("Node", pod.node))
    is_known = node and node.cards
    return is_known and fnmatch(node.cards[0].model or "", pattern)


def by_model(world, queue):
    """The most by which its quotas by model could raise a queue's quota."""
    return sum(each.quota for each in _quotas(world, queue))


def may_lose_gpus(world, victim, path):
    """Whether one of its queues asks for more than it is guaranteed: in all, or of this model."""
    if any(queue.request.gpu > queue.deserved.gpu for queue in path):
        return True
    if not any(_quotas(world, each.name) for each in world.all_of("Queue")):
        return False
    # A general quota gives way to quotas by model, so only those are certain.
    for queue in path:
        own = [each for each in _quotas(world, queue.name) if _has(world, victim, each.pattern)]
        if not own or any(queue.request.gpu > each.quota for each in own):
            return True
    return False


def _quotas(world, queue):
    policy = world.objects.get(("QueuePolicy", queue))
    return [each for each in policy.models if each.quota is not None] if policy else []
