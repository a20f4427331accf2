"""Putting a list of records where the readers can find it."""

from headrace.log.address import open_log


async def store(path, messages):
    async with open_log(path, write=True) as log:
        await log.history.append(messages)


async def read_with(reader, path, messages, *arguments):
    await store(path, messages)
    async with open_log(path) as log:
        return await reader(log, *arguments, lambda done, total: None)
