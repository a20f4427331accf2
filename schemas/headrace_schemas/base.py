"""What every model shares."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

# Leaves headroom in a signed 64-bit column for the difference of two amounts.
MAX_AMOUNT = 2**62 - 1

Amount = Annotated[int, Field(ge=0, le=MAX_AMOUNT)]


class Model(BaseModel):
    """Immutable, and tolerant of fields that a later release adds."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    def encode(self) -> bytes:
        """Return the JSON that goes on a topic. Null fields are left out."""
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)
