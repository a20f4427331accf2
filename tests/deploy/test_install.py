"""Helm against a real API server. No kubelet or controller runs, so no pod starts."""

from base64 import b64decode
from http import HTTPStatus

import pytest
from cryptography import x509

from testbed.api import Api, ApiError
from testbed.chart import CHART, IMAGE, KAFKA, RELEASE, HelmError, ensure_namespace, helm, of_kind
from testbed.control_plane import control_plane
from testbed.sharing import install_crds, minimal_crd, shipped_crds
from tests.deploy.modes import containers, pods, webhook

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
# Without their schemas, so only the metadata of these kinds is checked.
FOREIGN_KINDS = (
    ("cert-manager.io", "Issuer"),
    ("cert-manager.io", "Certificate"),
    ("monitoring.coreos.com", "PodMonitor"),
    ("monitoring.coreos.com", "PrometheusRule"),
)


@pytest.fixture(scope="module")
def plane():
    """Its own, since a release leaves CRDs behind."""
    with control_plane() as started:
        api = Api(started)
        for name in (RELEASE, "headrace-reservations", "nebuly-nvidia"):
            ensure_namespace(api, name)
        api.patch("Namespace", RELEASE, {"metadata": {"labels": RESTRICTED}})
        install_crds(api, *(minimal_crd(kind, f"{group}/v1") for group, kind in FOREIGN_KINDS))
        yield started


def names(api, kind):
    return {each["metadata"]["name"] for each in api.list(kind)}


def test_the_server_accepts_every_object_and_restricted_pod(plane, rendered):
    api = Api(plane)
    paths = {(each.api_version, each.kind): each.path for each in api.discover()}
    made = [
        {"apiVersion": "v1", "kind": "Pod", **pod}
        | {"metadata": pod["metadata"] | {"name": name, "namespace": RELEASE}}
        for name, pod in pods(rendered).items()
    ]
    # The StatefulSet controller would add this volume.
    owned = [each["spec"]["template"]["spec"] for each in of_kind(rendered, "StatefulSet")]
    for pod in (each for each in made if each["spec"] in owned):
        claim = {"name": "log", "persistentVolumeClaim": {"claimName": "log"}}
        pod["spec"] = pod["spec"] | {"volumes": [*pod["spec"]["volumes"], claim]}

    refusals = []
    for each in [*rendered, *made]:
        path = paths[each["apiVersion"], each["kind"]](each["metadata"].get("namespace"))
        try:
            api.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", each)
        except ApiError as error:
            refusals.append(error)

    # An object is found to exist already only after it has passed every check.
    assert [str(each) for each in refusals if each.status != HTTPStatus.CONFLICT] == []


def test_install_upgrade_roll_back_and_uninstall(plane):
    api, place = Api(plane), (f"--kubeconfig={plane.kubeconfig}", "--namespace=trial")
    values = webhook() | KAFKA
    # As where KAI-Scheduler is installed.
    theirs, *ours = shipped_crds()
    theirs["spec"]["names"]["shortNames"] = ["theirs"]
    train = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 7}
    api.create(theirs, train | {"metadata": {"name": "train"}})

    def certificate():
        files = api.get("Secret", "trial-headrace-webhook-tls", "trial")["data"]
        [hook] = api.get("MutatingWebhookConfiguration", "trial-headrace")["webhooks"]
        assert hook["clientConfig"]["caBundle"] == files["ca.crt"]
        return files

    def images():
        return [each["image"] for each in containers(api.list("Deployment"))]

    helm("install", "trial", CHART, *place, "--create-namespace", values=values)
    first = certificate()
    leaf, authority = (
        x509.load_pem_x509_certificate(b64decode(first[name])) for name in ("tls.crt", "ca.crt")
    )
    leaf.verify_directly_issued_by(authority)
    hosts = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert hosts.get_values_for_type(x509.DNSName) == ["trial-headrace-webhook.trial.svc"]

    helm("upgrade", "trial", CHART, *place, values=values | {"image": "newer"})
    assert (certificate(), images()) == (first, ["newer"] * 5)
    assert ours[0]["metadata"]["name"] in helm("get", "manifest", "trial", *place)

    with pytest.raises(HelmError, match="from the Kafka prefix headrace to SQLite"):
        helm("upgrade", "trial", CHART, *place, values=webhook())

    helm("rollback", "trial", *place)
    assert (certificate(), images()) == (first, [IMAGE["image"]] * 5)

    helm("uninstall", "trial", *place)
    for kind in ("Deployment", "ClusterRoleBinding", "FlowSchema", "Secret"):
        assert not [name for name in names(api, kind) if "trial" in name]
    assert names(api, "MutatingWebhookConfiguration") == set()
    assert names(api, "CustomResourceDefinition") >= {each["metadata"]["name"] for each in ours}
    kept = api.get("CustomResourceDefinition", theirs["metadata"]["name"])
    assert kept["spec"]["names"]["shortNames"] == ["theirs"]
    assert [api.get("PriorityClass", name)["value"] for name in ("train", "build")] == [7, 100]
