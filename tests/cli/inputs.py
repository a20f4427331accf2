"""Files for the commands to read, made in the current folder."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import yaml

from tests.history.stored import store

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = EXAMPLES / "cluster.yaml"
# Offsets in `demo_log`: the gang's victims are evicted, the gang is bound, and the end.
RECLAIMED_AT, GANG_BOUND_AT, LAST_OFFSET = 16, 20, 23
NODE_HEADER = "sn,cpu_milli,memory_mib,gpu,model"
POD_HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time"


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def manifests(*objects):
    return write("in.yaml", yaml.safe_dump_all(objects))


def trace(nodes=("n1,8000,8192,2,T4",), pods=("a,1000,1024,1,1000,,0,10",)):
    """Returns the arguments that simulate it."""
    write("nodes.csv", "\n".join([NODE_HEADER, *nodes]))
    write("pods.csv", "\n".join([POD_HEADER, *pods]))
    return "simulate", "--nodes", "nodes.csv", "--pods", "pods.csv"


def log_of(messages, name="log.db"):
    """Appends, if the log is there already."""
    asyncio.run(store(Path(name), messages))
    return name


def tamper(log, statement):
    with closing(sqlite3.connect(log)) as database, database:
        assert database.execute(statement).rowcount
