"""The GPU models that have MIG, and where each profile can sit.

The figures are NVIDIA's, from its MIG User Guide, mig-parted and go-nvml. The starts of H200 and
B200 are inferred from those of A100 and H100, whose limits they share.
`--mig-profiles FILE` extends or overrides them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from headrace.errors import HeadraceError
from headrace.kube.documents import closest, read_mapping
from headrace.kube.objects.validation import describe, quote
from headrace_schemas.devices import MAX_MIG_POSITIONS, MAX_MIG_PROFILES, MigProfile

MIG_PREFIX = "nvidia.com/mig-"
USUAL_COMPUTE_SLICES = 7

# `1c.3g.20gb` has one of the three compute slices of a `3g.20gb`.
_MIG_PROFILE = re.compile(r"(?:([1-9])c\.)?([1-9])g\.[0-9]{1,4}gb[a-zA-Z.+-]{0,32}")
_WORD = re.compile(r"[A-Z0-9]+")

MAX_FILE_BYTES = 256 * 1024
MAX_MODELS = 256
MAX_PRODUCT_LABELS = 64

_MISSPELT = 0.75
_REMEDY = "Correct the file that --mig-profiles names."

_Slices = Annotated[StrictInt, Field(ge=1, le=MAX_MIG_POSITIONS)]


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


def compute_slices(profile: str) -> int | None:
    """Of a name such as `3g.20gb`. Null if it names no MIG profile."""
    parts = _MIG_PROFILE.fullmatch(profile)
    return int(parts[1] or parts[2]) if parts else None


class _Profile(BaseModel):
    name: str
    memory_slices: _Slices
    starts: list[Annotated[StrictInt, Field(ge=0)]] = Field(
        min_length=1, max_length=MAX_MIG_POSITIONS
    )
    max_count: _Slices
    base: StrictBool = True

    @model_validator(mode="before")
    @classmethod
    def _has_no_slip(cls, given: object) -> object:
        """Remarks may stand beside the fields, but a misspelt `base` must not pass for one."""
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields and (
                meant := closest(str(key), cls.model_fields, _MISSPELT)
            ):
                raise ValueError(f"should have {meant} in the place of {quote(key)}")
        return given

    @field_validator("name")
    @classmethod
    def _is_a_profile(cls, name: str) -> str:
        if compute_slices(name) is None:
            raise ValueError("should be a name such as 1g.10gb or 1g.10gb+me")
        return name


class _Model(BaseModel):
    product_labels: list[str] = Field(min_length=1, max_length=MAX_PRODUCT_LABELS)
    compute_slices: _Slices
    memory_slices: _Slices
    profiles: list[_Profile] = Field(min_length=1, max_length=MAX_MIG_PROFILES)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not all(map(product_words, self.product_labels)):
            raise ValueError("each of its product_labels should name a product")
        if len({each.name.replace("+", ".") for each in self.profiles}) < len(self.profiles):
            raise ValueError("its profiles should have different names")
        for each in self.profiles:
            if max(each.starts) + each.memory_slices > self.memory_slices:
                raise ValueError(f"{each.name} should end within the model's memory_slices")
            if (compute_slices(each.name) or 0) * each.max_count > self.compute_slices:
                raise ValueError(f"max_count of {each.name} should fit the model's compute_slices")
        return self

    def as_model(self) -> MigModel:
        profiles = (
            mig_profile(each.name, each.memory_slices, each.starts, each.max_count, base=each.base)
            for each in self.profiles
        )
        return MigModel(tuple(self.product_labels), self.compute_slices, tuple(profiles))


class _File(BaseModel):
    models: dict[str, _Model] = Field(min_length=1, max_length=MAX_MODELS)


def load_mig_models(file: str | None) -> MigModels:
    """Raises `HeadraceError` for a file that cannot be used in full."""
    if file is None:
        return BUILT_IN_MODELS
    try:
        stated = _File.model_validate(read_mapping(file, MAX_FILE_BYTES, _REMEDY)).models
    except ValidationError as failure:
        fault = describe(failure.errors(include_url=False)[0])
        raise HeadraceError(f"{file}: {fault}", _REMEDY) from None
    kept = {name: model for name, model in BUILT_IN_MODELS.items() if name not in stated}
    return kept | {name: model.as_model() for name, model in stated.items()}
