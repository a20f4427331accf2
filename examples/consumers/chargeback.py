"""Bill each queue exactly: python chargeback.py HOST:PORT [PREFIX]

Prints a JSON line for each run that used GPUs, as it ends. A run is one pod's time on a node.
"""

import asyncio
import json
import sys
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer

from headrace_schemas import Run


async def charges(server: str, prefix: str = "headrace") -> AsyncIterator[dict[str, object]]:
    # A run may be published twice. In a database, its id would be the primary key.
    billed: set[str] = set()
    async with AIOKafkaConsumer(
        f"{prefix}.runs", bootstrap_servers=server, auto_offset_reset="earliest"
    ) as consumer:
        async for record in consumer:
            run = Run.model_validate_json(record.value)
            if run.resources["gpu"] and run.id not in billed:
                billed.add(run.id)
                yield {
                    "queue": run.queue,
                    "job": run.job,
                    "gpus": run.resources["gpu"] / 1000,
                    "start_ms": run.start_ms,
                    "end_ms": run.end_ms,
                    "gpu_hours": run.gpu_hours,
                }


async def main() -> None:
    async for charge in charges(*sys.argv[1:]):
        print(json.dumps(charge), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
