"""Taking over a role."""

import socket
import uuid
from typing import Literal

from headrace.core.state import DEFAULT_POOL
from headrace_schemas.records import FORMAT_VERSION, Claimed


def new_claim(role: Literal["informer", "allocator"], pool: str = DEFAULT_POOL) -> Claimed:
    owner = f"{socket.gethostname()}-{uuid.uuid4().hex[:12]}"
    named = None if pool == DEFAULT_POOL else pool
    return Claimed(version=FORMAT_VERSION, role=role, owner=owner, pool=named)
