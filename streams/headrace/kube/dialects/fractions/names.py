"""The annotations and labels of fractions: KAI-Scheduler's, and ours."""

# On pods, by their users.
FRACTION_ANNOTATION = "gpu-fraction"
MEMORY_ANNOTATION = "gpu-memory"
DEVICES_ANNOTATION = "gpu-fraction-num-devices"
CONTAINER_ANNOTATION = "gpu-fraction-container-name"
ASKING_ANNOTATIONS = (FRACTION_ANNOTATION, MEMORY_ANNOTATION, DEVICES_ANNOTATION)

# On pods, by our binder: comma lists of equal length. A group may be empty.
CARDS_ANNOTATION = "headrace.io/gpu-cards"
GROUPS_ANNOTATION = "headrace.io/gpu-groups"
UUIDS_ANNOTATION = "headrace.io/gpu-uuids"
# On our reservation pods: the card's index.
RESERVED_CARD_LABEL = "headrace.io/reserved-card"

# A pod with several cards has the label `runai-gpu-group/GROUP: GROUP` for each instead.
KAI_GROUP_LABEL = "runai-gpu-group"
KAI_RESERVATION_NAMESPACE = "kai-resource-reservation"
KAI_UUID_ANNOTATION = "run.ai/reserve_for_gpu_index"


def is_group_label(key: str) -> bool:
    return key.partition("/")[0] == KAI_GROUP_LABEL
