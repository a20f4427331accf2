"""A card's geometry, in words."""

from headrace.core.messages import profile_name
from headrace_schemas.devices import Geometry


def spell_slices(geometry: Geometry) -> str:
    counts = sorted((profile_name(resource), count) for resource, count in geometry.items())
    return ", ".join(f"{count} x {profile}" for profile, count in counts) or "uncut"
