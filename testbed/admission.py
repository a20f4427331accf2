"""Making the API server refuse some binds, as a cluster's own policy might."""

from collections.abc import Iterator
from contextlib import contextmanager

from testbed.api import Api, ApiError
from testbed.waiting import eventually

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
