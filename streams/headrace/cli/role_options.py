"""The options that say which roles run, and against which cluster."""

from typing import Annotated

from headrace.cli.options import option, words
from headrace.errors import HeadraceError
from headrace.pipeline.settings import Role

_ROLES = "|".join(Role)

KubeconfigOption = Annotated[
    str | None, option("kubeconfig", "Default: where kubectl looks.", metavar="FILE")
]
ContextOption = Annotated[
    str | None, option("context", "The kubeconfig context to use.", metavar="NAME")
]
RoleOption = Annotated[
    list[str] | None, option("role", f"{_ROLES}. Repeatable. Default: all.", metavar="ROLE")
]
LeaseNamespaceOption = Annotated[
    str | None, option("lease-namespace", "Where the Leases go. Default: our own.", metavar="NAME")
]


def roles_named(values: list[str] | None) -> set[Role]:
    names = words(values)
    if unknown := set(names) - set(Role):
        raise HeadraceError(f"there is no role {min(unknown)!r}", f"Give --role {_ROLES}.")
    return {Role(name) for name in names} or set(Role)
