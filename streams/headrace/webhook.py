"""The optional admission webhook, which fills in what the node agents need. It denies no pod."""

from base64 import b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import orjson
import structlog
from aiohttp import web

from headrace.kube.device_plugins import fractions
from headrace.kube.device_plugins.fractions import asking_annotation
from headrace.kube.device_plugins.hami import PRIORITY_RESOURCE, SHARE_RESOURCES
from headrace.kube.device_plugins.mig_models import MIG_PREFIX
from headrace.kube.device_plugins.nvidia import GPU_RESOURCE
from headrace.kube.objects.quantities import parse_milli, whole_units
from headrace.kube.objects.validation import Raw
from headrace.listening import Certificate, listening

# The API server takes bodies of up to 3 MiB, and adds its defaults.
MAX_REVIEW_BYTES = 8 * 2**20
_PRIORITY_VARIABLE = "CUDA_TASK_PRIORITY"

logger = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Mutation:
    """What is added to a new pod, as a JSON patch. A pod that has it all gets an empty one."""

    scheduler_names: tuple[str, ...]
    runtime_class: str | None = None
    cdi: bool = False

    def patch(self, pod: Raw) -> list[Raw]:
        spec = pod["spec"]
        if spec.get("schedulerName") not in self.scheduler_names:
            return []
        is_fraction = asking_annotation(pod["metadata"].get("annotations", {})) is not None
        sharer = fractions.fraction_container(pod) if is_fraction else None
        changes = {
            f"/spec/{kind}/{index}/{field}": value
            for kind in ("initContainers", "containers")
            for index, container in enumerate(spec.get(kind, ()))
            for field, value in self._fields(container, shares=container is sharer)
        }
        uses_gpus = is_fraction or any(
            name.startswith((GPU_RESOURCE, MIG_PREFIX))
            for container in fractions.every_container(pod)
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
        added = fractions.variables(cdi=self.cdi) if shares else []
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


@asynccontextmanager
async def serving(
    mutation: Mutation, certificate: Certificate, host: str, port: int
) -> AsyncIterator[None]:
    app = web.Application(client_max_size=MAX_REVIEW_BYTES)
    app.add_routes([web.get("/healthz", _health), web.post("/mutate", partial(_review, mutation))])
    async with listening(app, host, port, "--host and --port", certificate.context):
        logger.info("webhook is listening", host=host, port=port)
        yield


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _review(mutation: Mutation, call: web.Request) -> web.Response:
    try:
        review = orjson.loads(await call.read())
    except orjson.JSONDecodeError as error:
        raise web.HTTPBadRequest(text=f"the body is not JSON: {error}\n") from None
    match review:
        case {"kind": "AdmissionReview", "request": {"uid": str(uid)} as request}:
            response: Raw = {"uid": uid, "allowed": True}
        case _:
            raise web.HTTPBadRequest(text="the body is not an AdmissionReview\n")
    if patch := _patch(mutation, request):
        response |= {"patchType": "JSONPatch", "patch": b64encode(orjson.dumps(patch)).decode()}
    answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return web.json_response(body=orjson.dumps(answer))


def _patch(mutation: Mutation, request: Raw) -> list[Raw]:
    match request:
        case {"operation": "CREATE", "kind": {"group": "", "kind": "Pod"}, "object": dict(pod)}:
            try:
                return mutation.patch(pod)
            except (AttributeError, LookupError, TypeError, ValueError):
                # Mutation comes before validation, which will tell the user what is wrong.
                logger.warning("left an invalid pod as it was")
    return []
