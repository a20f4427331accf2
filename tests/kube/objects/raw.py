"""Raw objects as an API server lists them: with no kind or apiVersion."""

from headrace.kube.objects.kinds import SOURCES

READERS = {source.kind: source.read for source in SOURCES}


def read(kind, metadata=None, **fields):
    identity = {"name": "x", "uid": "u", "namespace": "team"}
    return READERS[kind]({"metadata": identity | (metadata or {}), **fields})


def read_pod(metadata=None, status=None, **spec):
    return read("Pod", metadata, spec={"containers": [{"name": "main"}], **spec}, status=status)


def needs(metadata=None, status=None, **spec):
    pod, problem = read_pod(metadata, status, **spec)
    assert problem is None
    return pod.needs


def container(requests=None, limits=None, **fields):
    return {"name": "main", "resources": {"requests": requests, "limits": limits}, **fields}


def sidecar(requests=None, **fields):
    return container(requests, restartPolicy="Always", **fields)


def expression(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}
