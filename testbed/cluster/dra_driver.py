"""A DRA driver that prepares made-up GPUs for a real kubelet, over its gRPC API (v1)."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

from testbed import dra
from testbed.api import Api
from testbed.cluster.device_plugins import CARDS, field, values

_SERVICE = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
_CDI_KIND = "k8s.gpu.nvidia.com/claim"


class DraDriver:
    """As NVIDIA's: it reads a claim's allocation, and writes a CDI file for the runtime."""

    def __init__(self, api: Api, node: str, cdi_folder: Path) -> None:
        self.api, self._cdi_folder = api, cdi_folder
        self.slice = dra.resource_slice(node, CARDS)
        self.uuids = {
            each["name"]: each["attributes"]["uuid"]["string"]
            for each in self.slice["spec"]["devices"]
        }

    def prepared(self) -> set[str]:
        """The UIDs of the claims."""
        return {file.stem for file in self._cdi_folder.glob("*.json")}

    @contextmanager
    def registered(self, folder: Path, deadline_s: float) -> Iterator[None]:
        """`folder` is the kubelet's `plugins_registry`, where it finds the socket by itself."""
        accepted = threading.Event()
        info = field(1, "DRAPlugin") + field(2, dra.GPUS) + field(4, "v1.DRAPlugin")

        def note_status(status: bytes) -> bytes:
            # Its first field says whether the kubelet has taken the driver.
            if status.startswith(b"\x08\x01"):
                accepted.set()
            return b""

        services = [
            _service(
                "pluginregistration.Registration",
                GetInfo=lambda _: info,
                NotifyRegistrationStatus=note_status,
            ),
            _service(
                _SERVICE,
                NodePrepareResources=lambda request: _by_claim(request, self._prepare),
                NodeUnprepareResources=lambda request: _by_claim(request, self._unprepare),
            ),
        ]
        server = grpc.server(ThreadPoolExecutor(), services)
        server.add_insecure_port(f"unix:{folder / 'dra.sock'}")
        server.start()
        try:
            assert accepted.wait(deadline_s), "the kubelet has not taken the driver"
            yield
        finally:
            server.stop(None).wait()

    def _prepare(self, namespace: str, uid: str, name: str) -> bytes:
        claim = self.api.get("ResourceClaim", name, namespace)
        results = dra.results(claim)
        assert claim["metadata"]["uid"] == uid
        assert {each["pool"] for each in results} == {self.slice["spec"]["pool"]["name"]}
        visible = ",".join(self.uuids[each["device"]] for each in results)
        edits = {"env": [f"NVIDIA_VISIBLE_DEVICES={visible}"]}
        spec = {"cdiVersion": "0.5.0", "kind": _CDI_KIND}
        spec |= {"devices": [{"name": f"claim-{uid}", "containerEdits": edits}]}
        # The runtime watches the folder, and must not meet half a file.
        (draft := self._cdi_folder / uid).write_text(json.dumps(spec))
        draft.rename(draft.with_suffix(".json"))
        return b"".join(
            field(
                1,
                field(1, each["request"]) + field(2, each["pool"]) + field(3, each["device"]),
                field(4, f"{_CDI_KIND}=claim-{uid}"),
            )
            for each in results
        )

    def _unprepare(self, namespace: str, uid: str, name: str) -> bytes:
        (self._cdi_folder / f"{uid}.json").unlink(missing_ok=True)
        return b""


def _service(name: str, **methods: Callable[[bytes], bytes]) -> grpc.GenericRpcHandler:
    handlers = {
        method: grpc.unary_unary_rpc_method_handler(lambda request, _, act=act: act(request))
        for method, act in methods.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)


def _by_claim(request: bytes, answer: Callable[[str, str, str], bytes]) -> bytes:
    response = b""
    for claim in values(request):
        namespace, uid, name = (each.decode() for each in values(claim))
        response += field(1, field(1, uid), field(2, answer(namespace, uid, name)))
    return response
