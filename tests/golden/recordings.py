"""The logs that releases have recorded, each with what its release said of it."""

import asyncio
import json
import shutil
from pathlib import Path

from headrace.log.opening import open_log

GOLDEN = Path(__file__).parent
RECORDINGS = sorted(GOLDEN.glob("*/*.tar.xz"))


def unpack(recording, folder):
    """Put `log.db` in the folder, and return what was said of it."""
    shutil.unpack_archive(recording, folder)
    return json.loads((folder / "said.json").read_text())


def entries_of(path):
    async def read():
        async with open_log(path) as log:
            history = log.history
            return [each async for each in history.read(await history.start(), await history.end())]

    return asyncio.run(read())
