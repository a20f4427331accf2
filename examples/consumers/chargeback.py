"""Meter each job's GPUs: python chargeback.py HOST:PORT [PREFIX]

Prints a JSON line whenever a stretch of steady use ends. It reads the jobs table, which holds only
what took effect, and where a share or a slice already has its price as a part of a GPU.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer

from headrace_schemas import JobRow

MILLI_MS_PER_GPU_HOUR = 1000 * 3_600_000


class Use(NamedTuple):
    queue: str
    gpu_milli: int


def use_of(value: bytes | None) -> Use | None:
    if value is None:
        return None
    job = JobRow.model_validate_json(value)
    # Room that is only held or reserved is free of charge. An evicted pod pays until it has left.
    paying = (pod for pod in job.pods if pod.node and pod.stage in ("bound", "terminating"))
    gpu_milli = sum(pod.gpu_milli for pod in paying)
    return Use(job.queue, gpu_milli) if gpu_milli else None


async def charges(server: str, prefix: str = "headrace") -> AsyncIterator[dict[str, object]]:
    running: dict[str, tuple[Use, int]] = {}
    async with AIOKafkaConsumer(
        f"{prefix}.jobs", bootstrap_servers=server, auto_offset_reset="earliest"
    ) as consumer:
        async for record in consumer:
            job, use = record.key.decode(), use_of(record.value)
            if job in running and running[job][0] != use:
                ended, start_ms = running.pop(job)
                used_milli_ms = ended.gpu_milli * (record.timestamp - start_ms)
                yield {
                    "queue": ended.queue,
                    "job": job,
                    "gpus": ended.gpu_milli / 1000,
                    "start_ms": start_ms,
                    "end_ms": record.timestamp,
                    "gpu_hours": used_milli_ms / MILLI_MS_PER_GPU_HOUR,
                }
            if use:
                running.setdefault(job, (use, record.timestamp))


async def main() -> None:
    async for charge in charges(*sys.argv[1:]):
        print(json.dumps(charge), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
