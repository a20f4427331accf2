"""The resources of NVIDIA's device plugin, and the labels of its GPU feature discovery."""

PREFIX = "nvidia.com/"
GPU_RESOURCE = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
# What `renameByDefault` appends to a resource that has replicas.
SHARED_SUFFIX = ".shared"

PRODUCT_LABEL = "nvidia.com/gpu.product"
COUNT_LABEL = "nvidia.com/gpu.count"
MEMORY_LABEL = "nvidia.com/gpu.memory"
REPLICAS_LABEL = "nvidia.com/gpu.replicas"
SHARING_LABEL = "nvidia.com/gpu.sharing-strategy"
MIG_STRATEGY_LABEL = "nvidia.com/mig.strategy"
PLUGIN_CONFIG_LABEL = "nvidia.com/device-plugin.config"
