"""Queue policies on a real API server."""

from itertools import count

from testbed.controllers import start_pod, terminating
from testbed.headrace_run import headrace_run, report, stop_cleanly, table
from testbed.manifests import node, pod
from testbed.notices import node_of, told
from testbed.sharing import install_crds, priority_class, queue, queue_policy
from testbed.waiting import eventually

PRODUCT = "nvidia.com/gpu.product"


def in_queue(name, team, **fields):
    return pod(name, labels={"kai.scheduler/queue": team}, **fields)


def budget_reason(api, team):
    conditions = api.get("Queue", team).get("status", {}).get("conditions", ())
    return next((each["reason"] for each in conditions if each["type"] == "WithinBudget"), None)


def test_a_quota_by_model_holds_until_the_budget_is_spent(api, kubeconfig, tmp_path):
    install_crds(api)
    api.create(node("a", 1, labels={PRODUCT: "A100"}), node("h", 2, labels={PRODUCT: "H100"}))
    api.create(queue("vision", quota=3), queue("speech"), priority_class("firm", 100))
    api.create(queue_policy("vision", models={"H100": {"quota": 2}}))
    api.create(queue_policy("speech", pause=True), in_queue("guest", "speech"))
    api.create(in_queue("safe", "vision", priorityClassName="firm"), in_queue("loose", "vision"))
    log, turns = str(tmp_path / "log.db"), count()

    with headrace_run(log, kubeconfig, tmp_path) as processes:
        eventually(lambda: node_of(api, "safe") == node_of(api, "loose") == "h")
        eventually(lambda: told(api, "guest", "spec.pause"))
        for name in ("safe", "loose"):
            start_pod(api, name)

        # With the typo gone its queue opens, but takes nothing from one within its quota.
        api.patch("QueuePolicy", "speech", {"spec": {"pause": None}})
        assert eventually(lambda: node_of(api, "guest")) == "a"
        api.create(in_queue("rival", "speech", nodeSelector={PRODUCT: "H100"}))
        eventually(lambda: told(api, "rival", "insufficient GPUs"))
        assert terminating(api) == set()

        # Two GPUs spend it in 1.8 seconds, which the log's next record shows.
        api.patch("QueuePolicy", "vision", {"spec": {"budget": {"gpuHours": 0.001, "per": "year"}}})

        def is_spent():
            api.patch("Node", "a", {"metadata": {"labels": {"turn": str(next(turns))}}})
            return budget_reason(api, "vision") == "BudgetSpent"

        eventually(is_spent)
        assert eventually(lambda: terminating(api)) == {"loose"}
        api.delete("Pod", "loose")
        assert eventually(lambda: node_of(api, "rival")) == "h"

        api.create(in_queue("late", "vision", priorityClassName="firm"), in_queue("idle", "vision"))
        api.delete("Pod", "guest")
        eventually(lambda: told(api, "late", "budget"))
        assert eventually(lambda: node_of(api, "idle")) == "a"
        stop_cleanly(*processes)

    assert (terminating(api), table(log, "queues")["vision"]["budget"]["left"]) == (set(), 0)
    assert report("replay", log)["diverged"] == 0
    assert report("audit", log)["violations"] == []
