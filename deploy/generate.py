"""Writes the plain manifests from the chart. Run `uv run python -m deploy.generate`."""

import re
from pathlib import Path

import yaml

from testbed.chart import ALL_SHARING, KAFKA, render_text

FOLDER = Path(__file__).parent
NOTICE = "# Generated from the chart by deploy/generate.py.\n"

# Without the chart one user runs every role, so these are all ClusterRoles for it to be bound to.
ROLES = {
    "headrace": "What the informer and the binder need for whole cards. The others are optional.",
    "headrace-leases": "For standbys, on Kafka. Bind it with a RoleBinding in --lease-namespace.",
    "headrace-karpenter": "For Karpenter.",
    "headrace-hami": "For HAMi.",
    "headrace-nos": "For nos.",
    "headrace-nos-mps": "For nos with MPS. Bind it with a RoleBinding beside --mps-config-map.",
    "headrace-fractions": "For fractions. Bind it with a RoleBinding in --reservation-namespace,\n"
    "# and never cluster-wide: whoever can create pods in a namespace can read its secrets.",
}
SHADOW = {
    "headrace-shadow": "Everything that `headrace run --shadow` needs. It can change nothing.\n"
    "# The check of these rights at the start posts SelfSubjectAccessReviews, which any user may\n"
    "# do and the API server does not store."
}
WEBHOOK = """\
# The optional admission webhook, with a certificate from cert-manager. Build the image from
# deploy/Dockerfile, and name your registry below.
apiVersion: v1
kind: Namespace
metadata:
  name: headrace
"""


def manifests() -> dict[str, str]:
    webhook = {"enabled": True, "certificate": {"source": "certManager"}}
    documents = {
        "rbac.yaml": _cluster_roles(ROLES, ALL_SHARING, KAFKA),
        "rbac-shadow.yaml": _cluster_roles(SHADOW, {"shadow": True}),
        "webhook.yaml": [WEBHOOK, *_documents({"webhook": webhook}, "webhook.yaml")],
    }
    return {name: NOTICE + "---\n".join(parts) for name, parts in documents.items()}


def _cluster_roles(comments: dict[str, str], *modes: dict[str, object]) -> list[str]:
    rules = {
        yaml.safe_load(text)["metadata"]["name"]: text.partition("\nrules:")[2]
        for values in modes
        for text in _documents(values, "rbac.yaml")
        if "\nrules:" in text
    }
    return [
        f"# {comment}\napiVersion: rbac.authorization.k8s.io/v1\nkind: ClusterRole\n"
        f"metadata:\n  name: {name}\nrules:{rules[name]}"
        for name, comment in comments.items()
    ]


def _documents(values: dict[str, object], template: str) -> list[str]:
    """As text, which keeps the comments."""
    text = render_text(
        values, f"--show-only=templates/{template}", "--api-versions=karpenter.sh/v1"
    )
    return [each.strip() + "\n" for each in re.split(r"---\n# Source: .*\n", text)[1:]]


if __name__ == "__main__":
    for file, content in manifests().items():
        (FOLDER / file).write_text(content)
