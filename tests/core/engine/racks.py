"""Clusters with a topology, and the rules that confine a job to a part of one."""

from testbed.manifests import node
from testbed.sharing import queue, topology
from tests.core.engine.world import World


def racks(**gpus):
    """A node named a1x is in zone a, rack 1."""
    nodes = (node(n, count, labels={"zone": n[0], "rack": n[1]}) for n, count in gpus.items())
    return World(*nodes, topology("dc", "zone", "rack"), queue("q", quota=-1))


def rule(required=None, preferred=None, name="dc"):
    levels = {"requiredTopologyLevel": required, "preferredTopologyLevel": preferred}
    return {"topology": name} | {key: level for key, level in levels.items() if level}
