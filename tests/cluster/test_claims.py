"""A fourth node has a DRA driver, and a runtime that gives containers what the driver prepares."""

from testbed import dra
from testbed.cluster.nodes import dra_node, wait_for
from testbed.cluster.release import new_release
from testbed.cluster.workloads import Workloads
from testbed.headrace_run import report


def test_a_pod_starts_with_the_devices_of_its_claim(cluster):
    api, workloads = cluster.api, Workloads(cluster)
    last = dra.selectors(f"device.attributes['{dra.GPUS}'].uuid.endsWith('-1')")
    picky, both = (
        dra.template(dra.claim("picky", selectors=last)),
        dra.template(dra.claim("both", 2)),
    )
    with dra_node(cluster) as driver, new_release(cluster, None) as release:
        release.deploy()
        api.create(dra.device_class(), driver.slice, picky, both)

        api.create(dra.claiming(workloads.pod("first", 0), picky))
        assert workloads.wait_running("first")[0].cards == [driver.uuids["gpu-1"]]

        api.create(dra.claiming(workloads.pod("second", 0), both))
        workloads.wait_unschedulable("second")
        workloads.finish("first")
        assert sorted(workloads.wait_running("second")[0].cards) == sorted(driver.uuids.values())

        workloads.remove()
        wait_for(lambda: not driver.prepared() and not api.list("ResourceClaim"))
        assert workloads.overbooked() == []
        assert report("audit", release.log)["violations"] == []
