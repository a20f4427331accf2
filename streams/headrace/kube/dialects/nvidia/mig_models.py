"""The GPU models that have MIG, and where each profile can sit.

The figures are NVIDIA's, from its MIG User Guide, mig-parted and go-nvml. The starts of H200 and
B200 are inferred from those of A100 and H100, whose limits they share.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.kube.dialects.nvidia.names import MIG_PREFIX
from headrace_schemas.devices import MigProfile

USUAL_COMPUTE_SLICES = 7

_WORD = re.compile(r"[A-Z0-9]+")


@dataclass(frozen=True, slots=True)
class MigModel:
    products: tuple[str, ...]
    """It is the model of a product that has all the words of one of these."""
    compute_slices: int
    profiles: tuple[MigProfile, ...]


def mig_profile(
    name: str, size: int, starts: Sequence[int], max_count: int, *, base: bool = True
) -> MigProfile:
    return MigProfile(
        resource=MIG_PREFIX + name.replace("+", "."),
        size=size,
        starts=tuple(sorted(set(starts))),
        max_count=max_count,
        base=base,
        media=re.search(r"[+.]me\b", name) is not None,
    )


def _seven_slices(products: tuple[str, ...], *gb: int) -> MigModel:
    eighth, quarter, half, whole = gb
    profiles = (
        mig_profile(f"1g.{eighth}gb", 1, range(7), 7),
        mig_profile(f"1g.{eighth}gb+me", 1, range(7), 1, base=False),
        mig_profile(f"1g.{quarter}gb", 2, (0, 2, 4, 6), 4, base=False),
        mig_profile(f"2g.{quarter}gb", 2, (0, 2, 4), 3),
        mig_profile(f"3g.{half}gb", 4, (0, 4), 2),
        mig_profile(f"4g.{half}gb", 4, (0,), 1),
        mig_profile(f"7g.{whole}gb", 8, (0,), 1),
    )
    return MigModel(products, 7, profiles)


_A30_PROFILES = (
    mig_profile("1g.6gb", 1, range(4), 4),
    mig_profile("1g.6gb+me", 1, range(4), 1, base=False),
    mig_profile("2g.12gb", 2, (0, 2), 2),
    mig_profile("2g.12gb+me", 2, (0, 2), 1, base=False),
    mig_profile("4g.24gb", 4, (0,), 1),
)

MigModels = dict[str, MigModel]
"""By name. Of two that match a product, the later wins."""

BUILT_IN_MODELS: MigModels = {
    "A30": MigModel(("A30",), 4, _A30_PROFILES),
    "A100-40": _seven_slices(("A100 40GB",), 5, 10, 20, 40),
    "A100-80": _seven_slices(("A100 80GB",), 10, 20, 40, 80),
    "H100-80": _seven_slices(("H100 80GB", "H100 PCIe"), 10, 20, 40, 80),
    "H100-94": _seven_slices(("H100 NVL",), 12, 24, 47, 94),
    "H200": _seven_slices(("H200",), 18, 35, 71, 141),
    "B200": _seven_slices(("B200",), 23, 45, 90, 180),
}


def product_words(product: str) -> set[str]:
    """Drivers differ in case, in order and in whether they name the maker."""
    return set(_WORD.findall(product.upper())) - {"NVIDIA"}


def find_model(product: str, models: MigModels) -> MigModel | None:
    words = product_words(product)
    for model in reversed(models.values()):
        if any(product_words(known) <= words for known in model.products):
            return model
    return None
