"""Print the GPU shares of the first pool's queues: python queue_shares.py HOST:PORT [PREFIX]"""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer, TopicPartition

from headrace_schemas import QueueRow


async def read_queues(server: str, prefix: str = "headrace") -> dict[str, QueueRow]:
    table = TopicPartition(f"{prefix}.queues", 0)
    latest: dict[str, bytes | None] = {}
    async with AIOKafkaConsumer(bootstrap_servers=server, auto_offset_reset="earliest") as consumer:
        if table.topic not in await consumer.topics():
            sys.exit(f"{server} has no topic {table.topic}")
        consumer.assign([table])
        end = (await consumer.end_offsets([table]))[table]
        while await consumer.position(table) < end:
            record = await consumer.getone()
            latest[record.key.decode()] = record.value
    # A null value has deleted its row.
    return {name: QueueRow.model_validate_json(value) for name, value in latest.items() if value}


async def main() -> None:
    print(f"{'queue':24} {'allocated':>10} {'fair share':>10} {'quota':>10}")
    for name, row in sorted((await read_queues(*sys.argv[1:])).items()):
        print(f"{name:24} {row.allocated.gpu:10g} {row.fair_share.gpu:10g} {row.deserved.gpu:10g}")


if __name__ == "__main__":
    asyncio.run(main())
