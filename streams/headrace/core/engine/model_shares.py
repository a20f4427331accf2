"""Each GPU model's fair shares, divided down the tree as the GPUs are in all."""

from collections import Counter
from typing import NamedTuple

from headrace.core.engine.gpu_models import GpuModels
from headrace.core.projections.fair_share_tree import Claimant, QueueTree, divide
from headrace.core.projections.queue_info import QueueShares
from headrace.core.projections.queue_policies import gpus_by_flavor
from headrace.core.state import ClusterState
from headrace_schemas.devices import WHOLE_CARD_MILLI


class ModelShare(NamedTuple):
    """In thousandths of a GPU, when the cycle began."""

    deserved: int = 0
    """What its other models leave of its quotas."""
    fair: int = 0


NO_SHARE = ModelShare()

ModelShares = dict[tuple[QueueShares, str], ModelShare]
"""Of the queues that have or want the model."""


def model_shares(state: ClusterState, tree: QueueTree, models: GpuModels) -> ModelShares:
    shares: ModelShares = {}
    requests = _requests(state, tree, models)
    for model, capacity in gpus_by_flavor(tree.cluster):
        divisions = [(capacity, tree.tops)]
        for whole, siblings in divisions:
            claims = {
                queue: _claimant(models, queue, model, min(request, queue.request.gpu))
                for queue in siblings
                if (request := requests[queue, model])
            }
            divide(whole, list(claims.values()), WHOLE_CARD_MILLI, state.policy.usage_weight_milli)
            for queue, claim in claims.items():
                shares[queue, model] = ModelShare(claim.deserved, claim.share)
                divisions += [(claim.share, queue.children)] if queue.children else []
    return shares


def _requests(
    state: ClusterState, tree: QueueTree, models: GpuModels
) -> Counter[tuple[QueueShares, str]]:
    """A pod that waits asks for every model that it could use."""
    requests = Counter[tuple[QueueShares, str]]()
    for queue in tree.queues.values():
        for model, amount in gpus_by_flavor(queue.allocated_at_first):
            requests[queue, model] = amount
    for jobs in state.job_index.job_classes.values():
        job = jobs[0]
        allocated, request = job.listed_demand
        if (gpus := request.gpu - allocated.gpu) and (leaf := tree.leaf(job.spec.queue)):
            shapes = {pod.shape for pod in job.pods.values()}
            for model in {m for shape in shapes for some in models.of_shape(shape) for m in some}:
                for queue in leaf.path:
                    requests[queue, model] += gpus * len(jobs)
    return requests


def _claimant(models: GpuModels, queue: QueueShares, model: str, request: int) -> Claimant:
    allocated = queue.allocated_at_first
    own = dict(gpus_by_flavor(allocated)).get(model, 0)
    reserved = dict(gpus_by_flavor(queue.reserved)).get(model, 0)
    deserved = max(reserved, own + models.own_quota_left(queue, model, allocated))
    rooms = [
        limit.amount - limit.part_of(allocated) for limit in queue.limits if limit.covers(model)
    ]
    requestable = max(0, min(request, own + min([queue.limit.gpu - allocated.gpu, *rooms])))
    # What it has borrowed of other models takes nothing from its quota for this one.
    requestable = max(requestable, min(request, deserved))
    weight, usage = queue.weight_milli.gpu, queue.usage.gpu
    return Claimant(deserved, requestable, weight, usage, queue.priority, queue.seniority)
