"""`--mig-profiles FILE`: GPU models that extend or override the built-in ones."""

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
from headrace.kube.dialects.nvidia.mig_models import (
    BUILT_IN_MODELS,
    MigModel,
    MigModels,
    mig_profile,
    product_words,
)
from headrace.kube.dialects.nvidia.slices import compute_slices
from headrace.kube.documents import closest, read_mapping
from headrace.kube.objects.validation import describe, quote
from headrace_schemas.devices import MAX_MIG_POSITIONS, MAX_MIG_PROFILES

MAX_FILE_BYTES = 256 * 1024
MAX_MODELS = 256
MAX_PRODUCT_LABELS = 64

_MISSPELT = 0.75
_REMEDY = "Correct the file that --mig-profiles names."

_Slices = Annotated[StrictInt, Field(ge=1, le=MAX_MIG_POSITIONS)]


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
