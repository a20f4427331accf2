"""The resources and annotations of HAMi's protocol."""

MEMORY_RESOURCE = "nvidia.com/gpumem"
MEMORY_PERCENT_RESOURCE = "nvidia.com/gpumem-percentage"
CORES_RESOURCE = "nvidia.com/gpucores"
PRIORITY_RESOURCE = "nvidia.com/priority"
SHARE_RESOURCES = (MEMORY_RESOURCE, MEMORY_PERCENT_RESOURCE, CORES_RESOURCE)

DEVICE_TYPE = "NVIDIA"

# On nodes.
REGISTER_ANNOTATION = "hami.io/node-nvidia-register"
CORDON_ANNOTATION = "hami.io/device-cordon"
LOCK_ANNOTATION = "hami.io/mutex.lock"

# On pods, by the scheduler and the device plugin. The first is a label too.
NODE_ANNOTATION = "hami.io/vgpu-node"
TIME_ANNOTATION = "hami.io/vgpu-time"
TO_ALLOCATE_ANNOTATION = "hami.io/vgpu-devices-to-allocate"
ALLOCATED_ANNOTATION = "hami.io/vgpu-devices-allocated"
BIND_PHASE_ANNOTATION = "hami.io/bind-phase"
BIND_TIME_ANNOTATION = "hami.io/bind-time"

# On pods, by their users.
USE_TYPE_ANNOTATION = "nvidia.com/use-gputype"
NO_USE_TYPE_ANNOTATION = "nvidia.com/nouse-gputype"
USE_UUID_ANNOTATION = "nvidia.com/use-gpuuuid"
NO_USE_UUID_ANNOTATION = "nvidia.com/nouse-gpuuuid"
MODE_ANNOTATION = "nvidia.com/vgpu-mode"
NUMA_BIND_ANNOTATION = "nvidia.com/numa-bind"
NODE_POLICY_ANNOTATION = "hami.io/node-scheduler-policy"
CARD_POLICY_ANNOTATION = "hami.io/gpu-scheduler-policy"
WEIGHTS_ANNOTATION = "hami.io/device-scoring-weights"
