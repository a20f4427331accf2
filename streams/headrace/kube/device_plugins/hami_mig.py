"""HAMi's MIG mode, from 2.10: the profiles that a card registers, and a pod's instances."""

import json
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from headrace.kube.device_plugins.mig_models import USUAL_COMPUTE_SLICES
from headrace.kube.device_plugins.nvidia import part_milli
from headrace_schemas.devices import (
    MAX_CARD_FIGURE,
    MAX_MIG_POSITIONS,
    WHOLE_CARD_CORES,
    InstanceProfile,
    MigInstance,
    Portion,
)

MODE = "mig"
ALLOCATIONS_ANNOTATION = "hami.io/vgpu-mig-allocations"

_Name = Annotated[str, Field(pattern=r"^[0-9A-Za-z.+-]{1,32}$")]


class _Placement(BaseModel):
    start: int = Field(ge=0)
    size: int = Field(ge=1)

    @model_validator(mode="after")
    def _is_on_the_card(self) -> Self:
        if self.start + self.size > MAX_MIG_POSITIONS:
            raise ValueError(f"should end within {MAX_MIG_POSITIONS} positions")
        return self


class RegisteredProfile(BaseModel):
    name: _Name
    memory_mib: int = Field(alias="memoryMB", ge=1, le=MAX_CARD_FIGURE)
    cores: int = Field(0, alias="core", ge=0, le=WHOLE_CARD_CORES)
    """Its part of the GPU's multiprocessors in percent, rounded up."""
    slices: int = Field(alias="sliceCount", ge=1, le=MAX_MIG_POSITIONS)
    placements: Annotated[list[_Placement], Field(max_length=MAX_MIG_POSITIONS)] | None = None

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if len({each.size for each in self.placements or ()}) > 1:
            raise ValueError("its placements should all have one size")
        return self


class _Allocation(BaseModel):
    container: int = Field(alias="containerIndex", ge=0)
    device: int = Field(alias="deviceIndex", ge=0)
    card_id: str = Field(alias="gpuUUID")
    profile: _Name
    placement: _Placement


_ALLOCATIONS = TypeAdapter(list[_Allocation])


def read_profiles(registered: Sequence[RegisteredProfile]) -> tuple[InstanceProfile, ...]:
    """The smallest first, as HAMi tries them."""
    return tuple(
        InstanceProfile(
            name=each.name,
            memory_mib=each.memory_mib,
            cores=each.cores,
            milli=part_milli(each.slices, _gpu_slices(registered)),
            size=each.placements[0].size,
            starts=tuple(sorted({placement.start for placement in each.placements})),
        )
        for each in sorted(registered, key=lambda each: (each.memory_mib, each.slices))
        if each.placements
    )


def _gpu_slices(registered: Sequence[RegisteredProfile]) -> int:
    """The profile of the whole GPU may not be allowed, but any profile's cores give its scale."""
    largest = max(registered, key=lambda each: each.slices)
    if not largest.cores:
        return USUAL_COMPUTE_SLICES
    return min(-(-largest.slices * WHOLE_CARD_CORES // largest.cores), USUAL_COMPUTE_SLICES)


def encode_instances(shares: Sequence[Portion], asking: Sequence[bool]) -> str:
    """`asking` says of every container, init containers first, whether it asks for GPUs."""
    indexes = [index for index, requested in enumerate(asking) if requested]
    allocations = [
        {
            "containerIndex": index,
            "deviceIndex": device,
            "gpuUUID": share.card_id,
            "profile": share.instance.profile,
            "placement": {"start": share.instance.start, "size": share.instance.size},
        }
        for position, index in enumerate(indexes)
        for device, share in enumerate(each for each in shares if each.container == position)
        if share.instance
    ]
    return json.dumps(allocations, separators=(",", ":"))


def decode_instances(text: str, card_ids: list[str]) -> list[MigInstance] | None:
    """One for each of the pod's cards in order, or None unless the text says just that."""
    try:
        allocations = _ALLOCATIONS.validate_json(text or "[]", strict=True)
    except ValidationError:
        return None
    allocations.sort(key=lambda each: (each.container, each.device))
    if [each.card_id for each in allocations] != card_ids:
        return None
    return [
        MigInstance(profile=each.profile, start=each.placement.start, size=each.placement.size)
        for each in allocations
    ]
