import asyncio

import pytest

from headrace.cli.logs import reading
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.log.interface import Message
from headrace.log.opening import open_log
from headrace.log.records import new_claim
from headrace.log.snapshots import nearest

CLAIM = Message.of(new_claim("informer"))


async def pools_of(address, **options):
    async with open_log(address, **options) as log:
        return log.pools


async def test_a_log_of_one_pool_gains_others_that_share_nothing_with_it(kafka_url):
    address = parse_address(kafka_url)
    async with open_log(address, write=True) as log:
        assert log.pools == ("default",)
        await log.history.append([CLAIM])
    with pytest.raises(HeadraceError, match="pools are default, and a100,default would move"):
        await pools_of(address, write=True, pools=["a100", "default"])

    async with open_log(address, write=True, pools=["default", "a100"]) as log:
        a100 = log.pool("a100")
        assert (log.partition, a100.partition) == (0, 1)
        assert await a100.history.append([Message("Note", b"new")] * 2) == 1
        await a100.commands.append([Message("Note", b"do")])
        await a100.snapshots.add_label(b"label")
        await a100.commit_binder_position(1)

        for pool, expected in ((log, (1, 0, [], 0)), (a100, (2, 1, [b"label"], 1))):
            ends = await pool.history.end(), await pool.commands.end()
            assert (*ends, await pool.snapshots.labels(), await pool.binder_position()) == expected

    assert await pools_of(address, write=True) == ("default", "a100")
    with pytest.raises(HeadraceError, match="pools are default,a100, and default would move"):
        await pools_of(address, write=True, pools=["default"])
    async with reading(kafka_url, "a100") as log:
        assert [entry.value async for entry in log.history.read(0, 1)] == [b"new"]
        assert (await nearest(log, 0)).state.pool == "a100"
    for pool, complaint in ((None, "pools default, a100.*--pool"), ("t4", "no pool t4.*a100")):
        with pytest.raises(HeadraceError, match=complaint):
            async with reading(kafka_url, pool):
                pass


async def test_of_two_lists_that_race_one_wins(kafka_url):
    address = parse_address(kafka_url)

    results = await asyncio.gather(
        *(pools_of(address, write=True, pools=pools) for pools in (["a", "b"], ["b", "a"])),
        return_exceptions=True,
    )

    (winner,) = [each for each in results if not isinstance(each, HeadraceError)]
    assert await pools_of(address) == winner


@pytest.mark.parametrize(
    ("pools", "complaint"),
    [
        (["default", "a100"], "an SQLite log has the one pool default"),
        (["a", "a"], "named twice"),
        (["a b"], "cannot be a pool's name"),
        ([f"p{number}" for number in range(257)], "over the limit of 256"),
    ],
)
async def test_pools_that_cannot_be_are_refused_before_anything_is_made(tmp_path, pools, complaint):
    with pytest.raises(HeadraceError, match=complaint):
        await pools_of(tmp_path / "log.db", write=True, pools=pools)

    assert not list(tmp_path.iterdir())
