"""The labels, annotations and resources of nos."""

PARTITIONING_LABEL = "nos.nebuly.com/gpu-partitioning"

# Followed by `INDEX-PROFILE`, and in a status by `-used` or `-free`.
SPEC_PREFIX = "nos.nebuly.com/spec-gpu-"
STATUS_PREFIX = "nos.nebuly.com/status-gpu-"
SPEC_PLAN_ANNOTATION = "nos.nebuly.com/spec-partitioning-plan"
STATUS_PLAN_ANNOTATION = "nos.nebuly.com/status-partitioning-plan"

# Followed by a profile such as `10gb`.
MPS_PREFIX = "nvidia.com/gpu-"
MPS_GB_MIB = 1024
MPS_RESERVED_ANNOTATION = "headrace.io/mps-reserved-mib"
