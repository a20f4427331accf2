"""The resources and annotations of TKE's gpu-manager."""

CORES_RESOURCE = "tencent.com/vcuda-core"
MEMORY_RESOURCE = "tencent.com/vcuda-memory"
MEMORY_UNIT_MIB = 256

# It ends in the container's position in `spec.containers`.
INDEXES_ANNOTATION_PREFIX = "tencent.com/predicate-gpu-idx-"
NODE_ANNOTATION = "tencent.com/predicate-node"
TIME_ANNOTATION = "tencent.com/predicate-time"
ASSIGNED_ANNOTATION = "tencent.com/gpu-assigned"
