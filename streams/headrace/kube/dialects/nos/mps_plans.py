"""Telling Nebuly's device plugin what to cut: a key of its ConfigMap, which a node label names."""

import re

import yaml

from headrace.kube.api import Api, Json, namespaced
from headrace.kube.dialects.nos.marks import DIGEST_CHARS, digest
from headrace.kube.dialects.nos.names import MPS_PREFIX
from headrace.kube.dialects.nos.node_progress import NodeProgress, survey, tallies
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE, PLUGIN_CONFIG_LABEL
from headrace.kube.dialects.texts import MAX_LABEL_CHARS
from headrace_schemas.commands import PartitionNode

_MAX_STEM_CHARS = MAX_LABEL_CHARS - DIGEST_CHARS - 1


class MpsPlan:
    def __init__(self, command: PartitionNode) -> None:
        self._command = command
        self.name = f"{_stem(command.node)}-{digest(command.id.model_dump_json())}"

    def named_by(self, seen: NodeProgress) -> str | None:
        return seen.labels.get(PLUGIN_CONFIG_LABEL)

    def is_answered(self, seen: NodeProgress) -> bool:
        """No plan id comes back, but the plugin has loaded it and the agent has looked since."""
        return seen.offers(self._command.cards) and not seen.reports(self._command.previous)

    def is_pending(self, seen: NodeProgress) -> bool:
        return False

    def is_in_force(self, seen: NodeProgress) -> bool:
        return True

    def changes(self, seen: NodeProgress) -> Json:
        return {"labels": {PLUGIN_CONFIG_LABEL: self.name}}

    def withdrawal(self, seen: NodeProgress) -> Json:
        assert seen.mark is not None
        # Nothing would stop the plugin from dropping a new slice that a pod has taken already.
        if any(seen.dropped_by(self._command.previous)):
            return {}
        return {"labels": {PLUGIN_CONFIG_LABEL: seen.mark.replaced}}

    async def update_keys(self, api: Api, config_map: str) -> None:
        """Add the command's key while it is open. Once it has ended, leave only the one in use."""
        path = namespaced("configmaps", config_map)
        while True:
            # In this order: a later command marks the node before it adds a key.
            shared = (await api.get(path)).json()
            seen = await survey(api, self._command)
            if seen is None or seen.mark is None:
                return
            data = shared.get("data", {})
            changes: dict[str, str | None]
            if seen.mark.ended:
                changes = dict.fromkeys(set(filter(self._is_ours, data)) - {self.named_by(seen)})
            else:
                changes = {} if self.name in data else {self.name: self._configuration()}
            if not changes or await api.patch(path, shared, {"data": changes}):
                return

    def _is_ours(self, key: str) -> bool:
        """Whether it is this node's: from here, or from nos's partitioner with a Unix time."""
        node = self._command.node
        ours = rf"{re.escape(_stem(node))}-[0-9a-f]{{{DIGEST_CHARS}}}"
        return re.fullmatch(rf"{ours}|{re.escape(node)}-\d{{10}}", key) is not None

    def _configuration(self) -> str:
        resources = [
            {
                "name": GPU_RESOURCE,
                "rename": resource.partition("/")[2],
                "memoryGB": int(resource.removeprefix(MPS_PREFIX).removesuffix("gb")),
                "devices": [str(index)],
                "replicas": count,
            }
            for index, card in enumerate(tallies(self._command.cards))
            for resource, count in sorted(card.items())
        ]
        configuration: Json = {"version": "v1", "flags": {"migStrategy": "none"}}
        # The plugin refuses an empty list.
        if resources:
            mps = {"failRequestsGreaterThanOne": True, "resources": resources}
            configuration["sharing"] = {"mps": mps}
        return yaml.safe_dump(configuration, sort_keys=False, default_flow_style=None)


def _stem(node: str) -> str:
    if len(node) <= _MAX_STEM_CHARS:
        return node
    # No node's own name has an underscore.
    return f"{node[: _MAX_STEM_CHARS - DIGEST_CHARS - 1]}_{digest(node)}"
