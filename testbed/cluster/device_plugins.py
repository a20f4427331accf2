"""Device plugins that offer made-up GPUs to a real kubelet, over its gRPC API (v1beta1)."""

import json
import threading
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import grpc

from testbed.agents.hami import LOCK, PHASE, REGISTER, TO_ALLOCATE, shares_in
from testbed.api import Api, ApiError
from testbed.manifests import GPU, Json

CARDS, CARD_MIB = 2, 16384
_SOCKET = "gpus.sock"


class WholeCards:
    """As NVIDIA's plugin: the kubelet chooses the cards, and the container is told their UUIDs."""

    def __init__(self, api: Api, node: str) -> None:
        self.api, self.node = api, node
        self.uuids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{i}.{node}')}" for i in range(CARDS)]

    def devices(self) -> list[str]:
        return self.uuids

    def node_metadata(self) -> Json:
        labels = {"product": "Tesla-T4", "count": CARDS, "memory": CARD_MIB}
        return {"labels": {f"{GPU}.{key}": str(value) for key, value in labels.items()}}

    def environment(self, devices: list[str]) -> Mapping[str, str]:
        return {"NVIDIA_VISIBLE_DEVICES": ",".join(devices)}

    @contextmanager
    def registered(self, folder: Path, deadline_s: float) -> Iterator[None]:
        """`folder` is the kubelet's `device-plugins`."""
        handlers = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
            "Allocate": grpc.unary_unary_rpc_method_handler(self._allocate),
        }
        service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", handlers)
        server = grpc.server(ThreadPoolExecutor(), [service])
        server.add_insecure_port(f"unix:{folder / _SOCKET}")
        server.start()
        try:
            options = [("grpc.default_authority", "localhost")]
            with grpc.insecure_channel(f"unix:{folder / 'kubelet.sock'}", options) as kubelet:
                request = field(1, "v1beta1") + field(2, _SOCKET) + field(3, GPU)
                register = kubelet.unary_unary("/v1beta1.Registration/Register")
                register(request, timeout=deadline_s, wait_for_ready=True)
            yield
        finally:
            server.stop(None).wait()

    def _list_and_watch(self, _: bytes, call: grpc.ServicerContext) -> Iterator[bytes]:
        ended = threading.Event()
        if call.add_callback(ended.set):
            yield b"".join(field(1, field(1, id_), field(2, "Healthy")) for id_ in self.devices())
            ended.wait()

    def _allocate(self, request: bytes, _: grpc.ServicerContext) -> bytes:
        response = b""
        for container in values(request):
            variables = self.environment([each.decode() for each in values(container)])
            entries = (field(1, field(1, key), field(2, text)) for key, text in variables.items())
            response += field(1, *entries)
        return response


class HamiShares(WholeCards):
    """As HAMi's plugin: it ignores the kubelet's choice, and serves the pod that has the lock."""

    SLOTS = 10

    def devices(self) -> list[str]:
        return [f"{card}-{slot}" for card in self.uuids for slot in range(self.SLOTS)]

    def node_metadata(self) -> Json:
        alike = {"count": self.SLOTS, "devmem": CARD_MIB, "devcore": 100, "health": True}
        cards = [
            {"id": card, "index": index, "type": "NVIDIA-Tesla T4", "mode": "hami-core", **alike}
            for index, card in enumerate(self.uuids)
        ]
        return {"annotations": {REGISTER: json.dumps(cards)}}

    def environment(self, devices: list[str]) -> Mapping[str, str]:
        """An exception makes the kubelet reject the pod."""
        lock = self.api.get("Node", self.node)["metadata"]["annotations"][LOCK]
        _, namespace, name = lock.split(",")
        annotations = self.api.get("Pod", name, namespace)["metadata"]["annotations"]
        entries = annotations[TO_ALLOCATE].split(";")
        position = next(position for position, entry in enumerate(entries) if entry)
        shares, entries[position] = shares_in(entries[position]), ""
        assert len(shares) == len(devices), f"{name} has {shares} for {devices}"
        changes = {TO_ALLOCATE: ";".join(entries)} | ({} if any(entries) else {PHASE: "success"})
        self.api.patch("Pod", name, {"metadata": {"annotations": changes}}, namespace)
        if not any(entries):
            self._unlock(lock)
        return {
            "NVIDIA_VISIBLE_DEVICES": ",".join(card for card, *_ in shares),
            "CUDA_DEVICE_MEMORY_LIMIT_0": f"{shares[0][1]}m",
        }

    def _unlock(self, lock: str) -> None:
        while (node := self.api.get("Node", self.node)["metadata"])["annotations"].get(
            LOCK
        ) == lock:
            unlocked = {"annotations": {LOCK: None}, "resourceVersion": node["resourceVersion"]}
            try:
                self.api.patch("Node", self.node, {"metadata": unlocked})
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise


# These messages hold only strings and messages, which protobuf writes as a tag, a length and the
# bytes. So they need no compiler.


def field(number: int, *parts: bytes | str) -> bytes:
    value = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    head, length = [number << 3 | 2], len(value)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + value


def values(message: bytes) -> Iterator[bytes]:
    """Of all its fields, in order."""
    data = iter(message)
    for _tag in data:
        length = 0
        for position, byte in enumerate(data):
            length |= (byte & 127) << 7 * position
            if byte < 128:
                break
        yield bytes(next(data) for _ in range(length))
