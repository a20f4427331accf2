"""The note on a node that makes partition commands safe to apply twice, or late.

Every write to the node carries it, under the node's version. So a binder that was paused fails
its precondition, reads the note, and learns that its command has ended or been overtaken.
"""

from hashlib import blake2b

from pydantic import ValidationError

from headrace.kube.api import Json
from headrace_schemas.base import Model
from headrace_schemas.commands import CommandId, PartitionNode

MARK_ANNOTATION = "headrace.io/partition"
DIGEST_CHARS = 16


class Mark(Model):
    command: CommandId
    expires_ms: int
    replaced: str | None = None
    """The plan id or configuration that the node had before."""
    ended: bool = False
    cause: str | None = None
    """Why it failed."""
    withdrawn: bool = False

    def overtakes(self, command: PartitionNode) -> bool:
        if (self.command.log, self.command.pool) == (command.id.log, command.id.pool):
            return (self.command.seq, self.command.index) > (command.id.seq, command.id.index)
        # Two logs have only the clock in common.
        return self.expires_ms > command.expires_ms

    def added_to(self, metadata: Json) -> Json:
        """The patch that makes these changes and leaves this mark."""
        annotations = metadata.get("annotations", {}) | {MARK_ANNOTATION: self.encode().decode()}
        return {"metadata": metadata | {"annotations": annotations}}


def read_mark(annotations: dict[str, str]) -> Mark | None:
    try:
        return Mark.model_validate_json(annotations.get(MARK_ANNOTATION, ""))
    except ValidationError:
        return None


def digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=DIGEST_CHARS // 2).hexdigest()
