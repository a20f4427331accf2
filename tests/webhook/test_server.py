"""The webhook's server by itself: its settings, bad requests and certificates."""

import json
import ssl
from base64 import b64decode
from contextlib import asynccontextmanager
from io import BytesIO

import aiohttp
import pytest

from headrace.errors import HeadraceError
from headrace.kube.device_plugins.fractions import unreachable
from headrace.listening import Certificate
from headrace.webhook import MAX_REVIEW_BYTES, Mutation, serving
from testbed.agents.nvidia import fraction_pod
from testbed.certificates import write_self_signed
from testbed.manifests import pod
from testbed.ports import HOST, free_ports

MUTATION = Mutation(("headrace",), runtime_class="nvidia", cdi=True)
RUNTIME = {"op": "add", "path": "/spec/runtimeClassName", "value": "nvidia"}


@asynccontextmanager
async def webhook(tls_files):
    """Gives a function that makes one request on a new connection."""
    (port,), first = free_ports(1), ssl.create_default_context(cafile=tls_files[0])

    async def call(path, body=None, trust=first):
        method, url = "POST" if body else "GET", f"https://{HOST}:{port}{path}"
        async with (
            aiohttp.ClientSession() as session,
            session.request(method, url, data=body and BytesIO(body), ssl=trust) as reply,
        ):
            return reply.status, await reply.text()

    async with serving(MUTATION, Certificate(*tls_files), HOST, port):
        yield call


async def patch_for(call, manifest, operation="CREATE"):
    kind = {"group": "", "kind": "Pod"}
    request = {"uid": "1", "operation": operation, "kind": kind, "object": manifest}
    review = json.dumps({"kind": "AdmissionReview", "request": request})
    response = json.loads((await call("/mutate", review.encode()))[1])["response"]
    assert (response["uid"], response["allowed"]) == ("1", True)
    return json.loads(b64decode(response["patch"])) if "patch" in response else []


async def test_only_our_new_gpu_pods_without_a_runtime_class_get_one(tls_files):
    async with webhook(tls_files) as call:
        assert await patch_for(call, pod("a")) == [RUNTIME]
        assert await patch_for(call, pod("a"), "UPDATE") == []
        assert await patch_for(call, pod("a", gpus=0)) == []
        assert await patch_for(call, pod("a", runtimeClassName="kata")) == []
        assert await patch_for(call, pod("a", scheduler="volcano")) == []
        assert await patch_for(call, {"spec": 7}) == []


def test_cdi_names_are_injected_once_and_satisfy_the_binder():
    manifest = fraction_pod("a", {"gpu-memory": "2000"})

    variables, runtime = MUTATION.patch(manifest)
    manifest["spec"]["containers"][0]["env"] = variables["value"]

    assert "headrace.io/gpu-cdi-devices" in str(variables["value"][0])
    assert (MUTATION.patch(manifest), runtime) == ([RUNTIME], RUNTIME)
    assert unreachable(manifest) is None


async def test_bad_requests_are_refused_with_their_cause(tls_files):
    refusals = [
        (b"{", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b'{"kind": "Pod"}', 400, "not an AdmissionReview"),
        (b" " * (MAX_REVIEW_BYTES + 1), 413, "Maximum request body size"),
    ]
    async with webhook(tls_files) as call:
        for body, status, cause in refusals:
            reply = await call("/mutate", body)
            assert (reply[0], cause in reply[1]) == (status, True)
        assert await call("/healthz") == (200, "ok\n")


async def test_a_new_certificate_is_served_once_its_key_is_there_too(tls_files, tmp_path):
    certificate, key = tls_files
    new_key = tmp_path / "new.key"

    async with webhook(tls_files) as call:
        write_self_signed(HOST, certificate, new_key)
        assert (await call("/healthz"))[0] == 200

        new_key.replace(key)
        renewed = ssl.create_default_context(cafile=certificate)
        assert (await call("/healthz", trust=renewed))[0] == 200


def test_unusable_tls_files_are_named(tls_files, tmp_path):
    certificate, _ = tls_files

    with pytest.raises(HeadraceError, match=r"missing\.key: No such file"):
        Certificate(certificate, tmp_path / "missing.key")
    with pytest.raises(HeadraceError, match="a matching pair of unencrypted PEM files"):
        Certificate(certificate, certificate)


async def test_a_port_in_use_is_named(tls_files):
    settings = MUTATION, Certificate(*tls_files), HOST, *free_ports(1)

    async with serving(*settings):
        with pytest.raises(HeadraceError, match=f"port .* of {HOST} is in use"):
            async with serving(*settings):
                pass
