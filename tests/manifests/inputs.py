"""Manifests as people write them."""

import yaml

from headrace.manifests.cluster import read_cluster

NOW_MS = 1_700_000_000_000
POD_SPEC = {"containers": [{"name": "main"}]}


def manifest(kind, name, metadata=None, **fields):
    return {"kind": kind, "metadata": {"name": name, **(metadata or {})}, **fields}


def pod(name, metadata=None, **spec):
    return manifest("Pod", name, metadata, apiVersion="v1", spec=POD_SPEC | spec)


def read_file(folder, content, name="in.yaml"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cluster([str(path)], NOW_MS)


def read(folder, *documents):
    return read_file(folder, yaml.safe_dump_all(documents))


def of_kind(manifests, kind):
    return {each.name: each for each in manifests.objects if each.kind == kind}


def pod_names(manifests):
    return [each.name for each in manifests.objects if each.kind == "Pod"]
