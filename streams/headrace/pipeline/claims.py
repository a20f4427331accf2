"""Taking over a role."""

import socket
import uuid
from typing import Literal

from headrace.core.state import DEFAULT_POOL
from headrace.log.claims import claim_by
from headrace_schemas.records import Claimed


def new_claim(role: Literal["informer", "allocator"], pool: str = DEFAULT_POOL) -> Claimed:
    owner = f"{socket.gethostname()}-{uuid.uuid4().hex[:12]}"
    return claim_by(owner, role, None if pool == DEFAULT_POOL else pool)
