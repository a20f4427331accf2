"""The resources of NVIDIA's device plugin, and the labels of its GPU feature discovery."""

GPU_RESOURCE = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
# What `renameByDefault` appends to a resource that has replicas.
SHARED_SUFFIX = ".shared"

PRODUCT_LABEL = "nvidia.com/gpu.product"
COUNT_LABEL = "nvidia.com/gpu.count"
MEMORY_LABEL = "nvidia.com/gpu.memory"
# Each resource has a label of its own name with this ending.
REPLICAS_SUFFIX = ".replicas"
SHARING_LABEL = "nvidia.com/gpu.sharing-strategy"
PLUGIN_CONFIG_LABEL = "nvidia.com/device-plugin.config"
