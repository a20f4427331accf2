"""What is added to a new pod, as a JSON patch. A pod that has it all gets an empty one."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.kube.dialects.fractions import environment
from headrace.kube.dialects.fractions.pods import asking_annotation
from headrace.kube.dialects.hami.names import PRIORITY_RESOURCE, SHARE_RESOURCES
from headrace.kube.dialects.nvidia.names import GPU_RESOURCE, MIG_PREFIX
from headrace.kube.objects.quantities import parse_milli, whole_units
from headrace.kube.objects.validation import Raw

_PRIORITY_VARIABLE = "CUDA_TASK_PRIORITY"


@dataclass(frozen=True, slots=True)
class Mutation:
    scheduler_names: tuple[str, ...]
    runtime_class: str | None = None
    cdi: bool = False

    def patch(self, pod: Raw) -> list[Raw]:
        spec = pod["spec"]
        if spec.get("schedulerName") not in self.scheduler_names:
            return []
        is_fraction = asking_annotation(pod["metadata"].get("annotations", {})) is not None
        sharer = environment.fraction_container(pod) if is_fraction else None
        changes = {
            f"/spec/{kind}/{index}/{field}": value
            for kind in ("initContainers", "containers")
            for index, container in enumerate(spec.get(kind, ()))
            for field, value in self._fields(container, shares=container is sharer)
        }
        uses_gpus = is_fraction or any(
            name.startswith((GPU_RESOURCE, MIG_PREFIX))
            for container in environment.every_container(pod)
            for name in _limits(container)
        )
        if self.runtime_class and uses_gpus and "runtimeClassName" not in spec:
            changes["/spec/runtimeClassName"] = self.runtime_class
        return [{"op": "add", "path": path, "value": value} for path, value in changes.items()]

    def _fields(self, container: Raw, *, shares: bool) -> Iterator[tuple[str, object]]:
        limits = _limits(container)
        # Without it the kubelet never calls HAMi's plugin. HAMi's default of 100 cores is left
        # out: it would tie a pod that only asks for whole cards to HAMi's nodes.
        if GPU_RESOURCE not in limits and not limits.keys().isdisjoint(SHARE_RESOURCES):
            yield "resources/limits", limits | {GPU_RESOURCE: "1"}
        added = environment.variables(cdi=self.cdi) if shares else []
        if PRIORITY_RESOURCE in limits:
            priority = whole_units(parse_milli(limits[PRIORITY_RESOURCE]))
            added.append({"name": _PRIORITY_VARIABLE, "value": str(priority)})
        names, present = {each["name"] for each in added}, container.get("env", [])
        # Ours come first, so that the pod's own can refer to them.
        variables = added + [each for each in present if each["name"] not in names]
        if variables != present:
            yield "env", variables


def _limits(container: Raw) -> Raw:
    limits: Raw = container.get("resources", {}).get("limits", {})
    return limits
