"""What differs between installations of the node agents. None of it reaches a decision unlogged."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class AgentSettings:
    mig_profiles: str | None = None
    """A file of further GPU models."""
    mps_config_map: str = "nebuly-nvidia/nos-device-plugin-configs"
    reservation_namespace: str = "headrace-reservations"
    reservation_image: str = "docker.io/library/debian:12-slim"
    """Any image with a shell, `sleep` and glibc, which nvidia-smi needs."""
    reservation_runtime_class: str | None = None
    delivers_fractions: bool = True
    """False where another scheduler's binder does, which needs none of our variables."""


DEFAULT_AGENTS = AgentSettings()
