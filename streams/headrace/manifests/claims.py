"""What the controller manager would have done for hand-written pods' ResourceClaims."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

from headrace.errors import HeadraceError
from headrace.kube.objects.validation import Raw, quote
from headrace.manifests.entries import MAX_FILE_BYTES, Entry, Remarks, lookup, make_entry
from headrace.manifests.kinds import CLAIM_TEMPLATE

CLAIM = "ResourceClaim"
MAX_EXPANDED_CLAIMS = 200_000
ADMIN_LABEL = "resource.kubernetes.io/admin-access"


def _mappings(value: object, *path: str) -> list[Raw]:
    """Anything else is left for the object's reader to report."""
    listed = lookup(value, *path)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _with_status(entry: Entry, changes: Raw) -> Entry:
    status = entry.raw.get("status") or {}
    if not isinstance(status, dict):
        return entry
    return replace(entry, raw=entry.raw | {"status": status | changes})


def expand_claims(entries: Sequence[Entry], remarks: Remarks) -> list[Entry]:
    """Return the entries with the claims of their templates, and without those."""
    expansion = _Expansion(entries, remarks)
    for entry in entries:
        if entry.kind == "Pod" and _mappings(entry.raw, "spec", "resourceClaims"):
            expansion.add_pod(entry)
    kept = (each for each in expansion.index.values() if each.kind != CLAIM_TEMPLATE)
    return [expansion.admitted(each) if each.kind == CLAIM else each for each in kept]


class _Expansion:
    def __init__(self, entries: Sequence[Entry], remarks: Remarks) -> None:
        self.index = {entry.identity: entry for entry in entries}
        self._remarks = remarks
        self._claims = self._bytes = 0

    def add_pod(self, pod: Entry) -> None:
        statuses = _mappings(pod.raw, "status", "resourceClaimStatuses")
        made = {str(each.get("name")): each.get("resourceClaimName") for each in statuses}
        for use in _mappings(pod.raw, "spec", "resourceClaims"):
            name, template = str(use.get("name")), use.get("resourceClaimTemplateName")
            is_due = isinstance(template, str) and name not in made
            if is_due and (claim := self._generate(pod, name, str(template))):
                made[name] = claim
                statuses.append({"name": name, "resourceClaimName": claim})
                self.index[pod.identity] = _with_status(pod, {"resourceClaimStatuses": statuses})
            if isinstance(used := use.get("resourceClaimName") or made.get(name), str):
                self._reserve(pod, used)

    def _generate(self, pod: Entry, use: str, template_name: str) -> str | None:
        template = self.index.get((CLAIM_TEMPLATE, pod.namespace, template_name))
        if template is None:
            remark = f"the {CLAIM_TEMPLATE} {quote(template_name)} is not in the input"
            self._remarks.notes.append(pod.describe(remark))
            return None
        spec = lookup(template.raw, "spec", "spec")
        self._claims += 1
        self._bytes += len(repr(spec))
        if self._claims > MAX_EXPANDED_CLAIMS or self._bytes > MAX_FILE_BYTES:
            limit = f"{MAX_EXPANDED_CLAIMS:,} claims or {MAX_FILE_BYTES:,} bytes"
            raise HeadraceError(
                template.describe(f"brings the claims made from templates over {limit}"),
                "Plan fewer pods at once.",
            )
        name = next(n for n in _names(pod, use) if (CLAIM, pod.namespace, n) not in self.index)
        owners = [{"uid": pod.uid, "controller": True}]
        raw = {"metadata": {"ownerReferences": owners}, "spec": spec}
        claim = make_entry(template.file, CLAIM, pod.namespace, name, raw)
        self.index[claim.identity] = replace(claim, made_from=template)
        return name

    def _reserve(self, pod: Entry, name: str) -> None:
        """Nobody can write down the UID that a hand-written pod will be given."""
        claim = self.index.get((CLAIM, pod.namespace, name))
        is_bound = bool(lookup(pod.raw, "spec", "nodeName"))
        is_running = is_bound and lookup(pod.raw, "status", "phase") not in ("Succeeded", "Failed")
        if claim is None or not lookup(claim.raw, "status", "allocation"):
            if is_running:
                lack = "has no status.allocation" if claim else "is not in the input"
                remark = f"it has a node, but holds no device of {quote(name)}, which {lack}"
                self._remarks.note_once((pod.file, lack), pod.describe(remark))
        elif pod.hand_written:
            consumers = _mappings(claim.raw, "status", "reservedFor")
            others = [each for each in consumers if each.get("name") != pod.name]
            if is_running or others != consumers:
                own = {"resource": "pods", "name": pod.name, "uid": pod.uid}
                self.index[claim.identity] = _with_status(claim, {"reservedFor": [*others, own]})

    def admitted(self, claim: Entry) -> Entry:
        namespace = self.index.get(("Namespace", "", claim.namespace))
        requests = _mappings(claim.raw, "spec", "devices", "requests")
        if (
            claim.hand_written
            and any(lookup(each, "exactly", "adminAccess") is True for each in requests)
            and namespace
            and lookup(namespace.raw, "metadata", "labels", ADMIN_LABEL) != "true"
        ):
            fault = (
                f"the API server would refuse it: adminAccess needs {ADMIN_LABEL} on its namespace"
            )
            self._remarks.problems.append(claim.describe(fault))
            return replace(claim, fault=claim.fault or fault)
        return claim


def _names(pod: Entry, use: str) -> Iterator[str]:
    return (f"{pod.name}-{use}{end}" for end in chain([""], (f"-{n}" for n in count(2))))
