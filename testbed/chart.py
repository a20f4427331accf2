"""The Helm chart, and tokens of its service accounts: Headrace's rights in every test."""

import json
import subprocess
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import yaml

from testbed import programs
from testbed.api import Api
from testbed.control_plane import ControlPlane
from testbed.manifests import Json
from testbed.waiting import eventually

CHART = Path(__file__).parent.parent / "deploy/chart"
RELEASE = "headrace"
USER = RELEASE
"""The account of all roles in one pod."""
IMAGE = {"image": "registry.example/headrace"}
KAFKA = {"kafka": {"brokers": ["kafka.example:9092"]}}
ALL_SHARING = {"gpuSharing": dict.fromkeys(("hami", "tke", "nos", "nosMps", "fractions"), True)}
TOKEN_LIFE_S = 24 * 3600

_ACCESS_KINDS = (
    "ServiceAccount",
    "ClusterRole",
    "Role",
    "ClusterRoleBinding",
    "RoleBinding",
    "PriorityLevelConfiguration",
    "FlowSchema",
)


class HelmError(Exception):
    pass


def helm(*words: str | Path, values: Json | None = None) -> str:
    """It sees no settings of the developer's, and so no cluster but that of --kubeconfig."""
    given = [] if values is None else ["--values=-"]
    with tempfile.TemporaryDirectory(prefix="helm-") as home:
        result = subprocess.run(
            [programs.helm(), *words, *given],
            input=json.dumps(IMAGE | (values or {})),
            env={"HOME": home},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise HelmError(result.stderr + result.stdout)
    return result.stdout


def render_text(values: Json, *flags: str, release: str = RELEASE, namespace: str = RELEASE) -> str:
    return helm("template", release, CHART, f"--namespace={namespace}", *flags, values=values)


def render(values: Json, release: str = RELEASE, namespace: str = RELEASE) -> list[Json]:
    text = render_text(values, release=release, namespace=namespace)
    return list(yaml.load_all(text, yaml.CSafeLoader))


def of_kind(objects: Iterable[Json], *kinds: str) -> list[Json]:
    return [each for each in objects if each["kind"] in kinds]


def authorize(plane: ControlPlane) -> Path:
    """Make the accounts of every role, with all GPU sharing on, and return `USER`'s kubeconfig."""
    # Outside a pod, this is where Leases go.
    apart = render(ALL_SHARING | KAFKA, namespace="default")
    objects = {_key(each): each for each in render(ALL_SHARING, namespace="default")}
    for each in apart:
        # Either mode has these, for its own accounts.
        if (same := objects.setdefault(_key(each), each)) is not each:
            _subjects(same).extend(_subjects(each))
    # The chart runs all roles in one process only on SQLite. The tests do so on Kafka too.
    user = {"kind": "ServiceAccount", "name": USER, "namespace": "default"}
    _subjects(objects["RoleBinding", f"{RELEASE}-leases"]).append(user)
    create_accounts(plane, objects.values())
    return plane.kubeconfig_for(USER)


def kubeconfig_of(role: str, kubeconfig: Path) -> Path:
    """The role's own account, given what `authorize` returned. Any other file stands for itself."""
    own = kubeconfig.with_stem(f"{USER}-{role}")
    return own if kubeconfig.stem == USER and own.exists() else kubeconfig


def create_accounts(plane: ControlPlane, objects: Iterable[Json]) -> None:
    """Create the accounts among these, and their rights. Each becomes a user of the plane."""
    api, wanted = Api(plane), of_kind(objects, *_ACCESS_KINDS)
    for namespace in {each["metadata"].get("namespace", "default") for each in wanted}:
        ensure_namespace(api, namespace)
    api.create(*wanted)
    for account in of_kind(wanted, "ServiceAccount"):
        name, namespace = account["metadata"]["name"], account["metadata"]["namespace"]
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        issued = api.request("POST", path, {"spec": {"expirationSeconds": TOKEN_LIFE_S}})
        plane.remember(name, issued["status"]["token"])
    roles = {each["metadata"]["name"]: each for each in of_kind(wanted, "ClusterRole", "Role")}
    for binding in of_kind(wanted, "ClusterRoleBinding", "RoleBinding"):
        rule = roles[binding["roleRef"]["name"]]["rules"][-1]
        question = {
            "verb": rule["verbs"][0],
            "resource": rule["resources"][0],
            "group": rule["apiGroups"][0],
            "name": rule.get("resourceNames", [""])[0],
            "namespace": binding["metadata"].get("namespace", ""),
        }
        # The authorizer learns of a grant by a watch of its own.
        eventually(partial(may, Api(plane, binding["subjects"][0]["name"]), **question))


def may(user: Api, verb: str, resource: str, group: str = "", **where: str) -> bool:
    """What the API server says. `where` may have a namespace and a name."""
    resource, _, subresource = resource.partition("/")
    asked = {"verb": verb, "resource": resource, "subresource": subresource, "group": group}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    review = user.request("POST", path, {"spec": {"resourceAttributes": asked | where}})
    return bool(review["status"]["allowed"])


def ensure_namespace(api: Api, name: str) -> None:
    if name not in {each["metadata"]["name"] for each in api.list("Namespace")}:
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})


def _key(item: Json) -> tuple[str, str]:
    return item["kind"], item["metadata"]["name"]


def _subjects(item: Json) -> list[Json]:
    holder = item["spec"]["rules"][0] if item["kind"] == "FlowSchema" else item
    subjects: list[Json] = holder.get("subjects", [])
    return subjects
