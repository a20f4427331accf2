"""Taking over a role."""

import socket
import uuid
from typing import Literal

from headrace_schemas.records import Claimed


def new_claim(role: Literal["informer", "allocator"]) -> Claimed:
    return Claimed(role=role, owner=f"{socket.gethostname()}-{uuid.uuid4().hex[:12]}")
