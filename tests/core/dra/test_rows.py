"""How DRA's devices show in the tables, in `state` and on the dashboard."""

from headrace.cli.views.cluster import print_nodes
from headrace.core.table_rows import node_rows, pod_row
from headrace.web.nodes import drawings
from headrace_schemas import DeviceCount
from tests.core.dra.objects import (
    DRIVER,
    add,
    allocation,
    claim,
    cluster,
    device,
    dra_node,
    gpu,
    partitionable,
    request,
    templated,
    user,
)
from tests.core.fold.stories import tracked


def busy_node(**fields):
    cards = [gpu(10), gpu(2), *partitionable(0), device("channel-0", "channel"), device("nic-0")]
    sim = cluster(dra_node("n1", cards, **fields))
    add(sim, templated("a", request("mig", "profile=2g", of="mig"), request("c", of="channel")))
    add(sim, claim("shared"), user("b", "shared"), user("c", "shared"))
    sim.schedule()
    return sim


def test_a_nodes_row_has_a_card_for_each_gpu_and_counts_its_other_devices():
    sim = busy_node()

    row = node_rows(sim.state)["n1"]

    assert [(c.index, c.device, c.used_milli, c.claims, c.pods) for c in row.cards] == [
        (0, "gpu-0", 500, {"ns/a-devices": ("gpu-0-mig-2g-0",)}, ("ns/a",)),
        (1, "gpu-2", 0, {}, ()),
        (2, "gpu-10", 1000, {"ns/shared": ("gpu-10",)}, ("ns/b", "ns/c")),
    ]
    assert row.devices == (DeviceCount(driver=DRIVER, count=2, used=1),)
    assert pod_row(tracked(sim, "a")).claims == {"a-devices": ("gpu-0-mig-2g-0", "channel-0")}


def test_a_claim_without_a_pod_shows_too_and_has_the_row_written_again(capsys):
    sim = busy_node()

    add(sim, claim("idle", allocation=allocation("n1", "gpu-2")))

    row = node_rows(sim.state)["n1"]
    assert (row.offset, row.cards[1].used_milli) == (sim.state.chain.offset, 1000)
    drawn = drawings(sim.state.nodes["n1"], named=True)
    assert [(p.milli, p.pod, p.profile) for card in drawn for p in card.parts] == [
        (500, "ns/a", "2g"),
        (1000, None, None),
        (1000, "ns/b", None),
    ]
    print_nodes(sim.state)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["ns/idle", "n1", "gpu-2", "(none)"] in lines
    assert any("2.5/3" in line for line in lines)


def test_a_cordon_shows_on_its_card_and_one_that_names_nothing_says_so():
    row = node_rows(busy_node(cordoned_gpus=("gpu-2", "gpu-7")).state)["n1"]

    assert [card.fault for card in row.cards] == [None, "cordoned", None]
    assert '"gpu-7"' in row.cordon_problem
