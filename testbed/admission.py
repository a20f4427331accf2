"""The API server's admission: a policy that refuses some binds, and Headrace's webhook."""

from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from testbed.api import Api, ApiError
from testbed.manifests import Json, pod
from testbed.waiting import eventually

WEBHOOK_FILE = Path(__file__).parent.parent / "deploy/webhook.yaml"
REFUSAL = "this pod may not be bound"
_NAME = "refuse-binds"
_KINDS = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")


@contextmanager
def refusing_binds(api: Api, name_prefix: str) -> Iterator[None]:
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/binding"],
    }
    check = {"expression": f"!object.metadata.name.startsWith('{name_prefix}')", "message": REFUSAL}
    specs = (
        {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]},
        {"policyName": _NAME, "validationActions": ["Deny"]},
    )
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": _NAME}}
    for kind, spec in zip(_KINDS, specs, strict=True):
        api.create(header | {"kind": kind, "spec": spec})
    try:
        eventually(lambda: _is_refused(api, f"{name_prefix}-probe"))
        yield
    finally:
        for kind in _KINDS:
            api.delete(kind, _NAME)
        eventually(lambda: not _is_refused(api, f"{name_prefix}-probe"))


def _is_refused(api: Api, name: str) -> bool:
    """Admission comes first, so it answers even for a pod that does not exist."""
    binding = {"metadata": {"name": name}, "target": {"name": "none"}}
    try:
        api.request("POST", f"/api/v1/namespaces/default/pods/{name}/binding", binding)
    except ApiError as error:
        return REFUSAL in str(error)
    return False


@contextmanager
def mutating_webhook(api: Api, url: str, authority: Path) -> Iterator[None]:
    """Register the configuration in deploy/webhook.yaml, for a server at `url`."""
    shipped = yaml.safe_load_all(WEBHOOK_FILE.read_text())
    (configuration,) = (each for each in shipped if each["kind"] == "MutatingWebhookConfiguration")
    (hook,) = configuration["webhooks"]
    hook["clientConfig"] = {
        "url": url + hook["clientConfig"]["service"]["path"],
        "caBundle": b64encode(authority.read_bytes()).decode(),
    }
    api.create(configuration)
    try:
        eventually(lambda: _is_mutated(api))
        yield
    finally:
        api.delete(configuration["kind"], configuration["metadata"]["name"])
        eventually(lambda: not _is_mutated(api))


def admitted(api: Api, manifest: Json) -> Json:
    """The pod as it would be stored."""
    return api.request("POST", "/api/v1/namespaces/default/pods?dryRun=All", manifest)


def _is_mutated(api: Api) -> bool:
    probe = pod("probe", gpus=0)
    probe["metadata"]["annotations"] = {"gpu-fraction": "0.5"}
    return "env" in admitted(api, probe)["spec"]["containers"][0]
