"""Every field of the state is either stored in a snapshot or rebuilt from it.

When this fails for a new field: store it (core/snapshot.py), or, if restoring rebuilds it,
name it here. A cache goes in `NOT_KEPT`.
"""

import pytest

from headrace.core.snapshot import (
    SavedEvictionLoops,
    SavedHistory,
    SavedJob,
    SavedLearner,
    SavedNode,
    SavedPod,
    SavedState,
)
from tests.core.fold.stories import cluster, node, pod
from tests.core.snapshot.likeness import fields_of

STATE = cluster(node("n1"), pod("a"), placement="value").state
(JOB,) = STATE.job_index.jobs.values()

# An instance, its fields that are stored, and those that are rebuilt or have a row of their own.
ACCOUNTS = [
    (
        STATE,
        [
            *SavedState.model_fields,
            "listed",
            "pods",
            "replacements",
            "outstanding",
            "partitioning",
            "sources",
            "detaching",
            "chosen_nodes",
            "spending",
            "forecast_samples",
        ],
        "_dependents allocations catalog digest eviction_loops history job_index learner nodes "
        "run_times unreported foreign_nominees",
    ),
    (STATE.pods["ns/a"], [*SavedPod.model_fields, "shape"], "charge job stuck"),
    (
        JOB,
        [*SavedJob.model_fields, "pods"],
        "allocated evicting_count nominated_count listed_demand listed_class listed_order live "
        "min_children only_set expected_ms setback_ms limited_count longest_limit_ms "
        "bound_milli metered "
        "placed_count request sets strays unplaced_count",
    ),
    (
        JOB.sets[""],
        [],
        "blocked collected gated nominated leaving minimum name pending placed reported "
        "succeeded_here",
    ),
    (
        STATE.nodes["n1"],
        SavedNode.model_fields,
        "cards dialect foreign nominated is_only_counted leaving name pods staying rates "
        "other_gpus lost_reservation_pod "
        "capacity models limits shares_by_container published plugin_models",
    ),
    (
        STATE.allocations,
        ["nodes"],
        "claim_users foreign_victims imposed leaving charges shareable sharing "
        "nominated_with_spread "
        "deadlines _deadline_of inventory claims dra",
    ),
    (STATE.allocations.charges, [], "has_dialects has_partitioning has_subdivided rates_in_use"),
    (
        STATE.job_index,
        ["jobs"],
        "_job_classes _run_times hour_ms limited "
        "demand class_heads nominated preemptible shrinking stale",
    ),
    (
        STATE.catalog,
        ["collections", "budget_offsets"],
        "_pods budgets claims namespaces priority_classes queues storage_classes topologies "
        "progressed volumes attachments capacities csi_drivers csi_nodes queue_policies "
        "reservations next_jobs",
    ),
    (STATE.digest, ["_parts"], "_chain _total changed"),
    (STATE.learner, SavedLearner.model_fields, ""),
    (STATE.eviction_loops, [*SavedEvictionLoops.model_fields, "by_lineage"], ""),
    (STATE.history, [*SavedHistory.model_fields, "buckets", "usage"], ""),
]


@pytest.mark.parametrize(
    ("thing", "stored", "rebuilt"), ACCOUNTS, ids=[type(each).__name__ for each, *_ in ACCOUNTS]
)
def test_no_field_is_left_out_of_snapshots(thing, stored, rebuilt):
    assert fields_of(thing) == sorted([*stored, *rebuilt.split()])
