# A node of each GPU dialect, and pods for it. Try: headrace plan examples/gpu-sharing.yaml
apiVersion: v1
kind: Node
metadata:
  name: hami
  annotations:
    hami.io/node-nvidia-register: >-
      [{"id": "GPU-a", "count": 10, "devmem": 24000, "devcore": 100, "type": "NVIDIA L4", "health": true},
       {"id": "GPU-b", "index": 1, "count": 10, "devmem": 24000, "devcore": 100, "type": "NVIDIA L4"}]
status:
  allocatable: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "20"}
---
apiVersion: v1
kind: Node
metadata:
  name: tke
status:
  capacity: {cpu: "16", memory: 64Gi, tencent.com/vcuda-core: "200", tencent.com/vcuda-memory: "128"}
---
apiVersion: v1
kind: Node
metadata:
  name: plain
  labels: {nvidia.com/gpu.product: NVIDIA-A10, nvidia.com/gpu.memory: "24000"}
status:
  allocatable: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "2"}
---
apiVersion: v1
kind: Node
metadata:
  name: replicas
  labels:
    nvidia.com/gpu.product: Tesla-T4-SHARED
    nvidia.com/gpu.replicas: "4"
    nvidia.com/gpu.sharing-strategy: time-slicing
status:
  allocatable: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: Node
metadata:
  name: static-mig
  labels: {nvidia.com/gpu.product: NVIDIA-A30, nvidia.com/mig.strategy: mixed}
status:
  allocatable: {cpu: "16", memory: 64Gi, nvidia.com/mig-2g.12gb: "2"}
---
apiVersion: v1
kind: Node
metadata:
  name: nos-mig
  labels:
    nos.nebuly.com/gpu-partitioning: mig
    nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
    nvidia.com/gpu.count: "1"
  annotations:
    nos.nebuly.com/status-gpu-0-7g.80gb-free: "1"
status:
  allocatable: {cpu: "16", memory: 64Gi, nvidia.com/mig-7g.80gb: "1"}
---
apiVersion: v1
kind: Node
metadata:
  name: nos-mps
  labels:
    nos.nebuly.com/gpu-partitioning: mps
    nvidia.com/gpu.product: Tesla-V100-SXM2-16GB
    nvidia.com/gpu.count: "1"
    nvidia.com/gpu.memory: "16384"
status:
  allocatable: {cpu: "16", memory: 64Gi}
---
# HAMi: 6000 MiB and 25% of the cores of an L4.
apiVersion: v1
kind: Pod
metadata:
  name: hami-share
  annotations: {nvidia.com/use-gputype: L4}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/gpu: "1", nvidia.com/gpumem: "6000", nvidia.com/gpucores: "25"}
---
# This one stays pending: gpumem counts MiB, and takes no unit.
apiVersion: v1
kind: Pod
metadata:
  name: hami-typo
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/gpu: "1", nvidia.com/gpumem: 6Gi}
---
# TKE: 40% of the cores, and 16 blocks of 256 MiB.
apiVersion: v1
kind: Pod
metadata:
  name: tke-share
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {tencent.com/vcuda-core: "40", tencent.com/vcuda-memory: "16"}
---
# A fraction of a plain card.
apiVersion: v1
kind: Pod
metadata:
  name: half
  annotations: {gpu-fraction: "0.5"}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
---
# A fraction by memory, in MiB.
apiVersion: v1
kind: Pod
metadata:
  name: by-memory
  annotations: {gpu-memory: "6000"}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
---
# A bare count fits any node with nvidia.com/gpu, so this one chooses a replica.
apiVersion: v1
kind: Pod
metadata:
  name: replica
spec:
  schedulerName: headrace
  nodeSelector: {nvidia.com/gpu.product: Tesla-T4-SHARED}
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/gpu: "1"}
---
# An instance that exists already.
apiVersion: v1
kind: Pod
metadata:
  name: mig-ready
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/mig-2g.12gb: "1"}
---
# An instance that must be cut first.
apiVersion: v1
kind: Pod
metadata:
  name: mig-new
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/mig-3g.40gb: "1"}
---
# An MPS slice, which also must be cut first. The MPS server needs hostIPC and its own user.
apiVersion: v1
kind: Pod
metadata:
  name: mps-new
spec:
  schedulerName: headrace
  hostIPC: true
  securityContext: {runAsUser: 1000}
  containers:
    - name: main
      image: example.com/model
      resources:
        limits: {nvidia.com/gpu-4gb: "1"}
