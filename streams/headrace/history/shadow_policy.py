"""How a shadow log says whose pods it follows.

Its policy puts a prefix before each scheduler name. So the log itself makes no pod ours, and an
allocator that is pointed at it has nothing to decide, nor a binder anything to do.
"""

from headrace_schemas.events import Policy

# kube-scheduler backs off from a pod for up to 10 s.
DEFAULT_PATIENCE_MS = 15_000

_PREFIX = "shadow-of:"


def marked(policy: Policy) -> Policy:
    names = tuple(_PREFIX + name for name in policy.scheduler_names)
    return policy.model_copy(update={"scheduler_names": names})


def unmarked(policy: Policy) -> Policy:
    names = tuple(name.removeprefix(_PREFIX) for name in policy.scheduler_names)
    return policy.model_copy(update={"scheduler_names": names})


def is_marked(policy: Policy) -> bool:
    return any(name.startswith(_PREFIX) for name in policy.scheduler_names)
