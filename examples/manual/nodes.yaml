# The cluster of the manual's tutorial, tasks and runbook.
apiVersion: v1
kind: Node
metadata:
  name: h100-1
  labels: {nvidia.com/gpu.product: H100}
status:
  allocatable: {cpu: "96", memory: 768Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: h100-2
  labels: {nvidia.com/gpu.product: H100}
status:
  allocatable: {cpu: "96", memory: 768Gi, pods: "110", nvidia.com/gpu: "8"}
---
# HAMi shares its two cards. The taint keeps them for the pods that ask for a share.
apiVersion: v1
kind: Node
metadata:
  name: l4-1
  annotations:
    hami.io/node-nvidia-register: >-
      [{"id": "GPU-a", "index": 0, "count": 10, "devmem": 24000, "devcore": 100, "type": "NVIDIA L4", "health": true},
       {"id": "GPU-b", "index": 1, "count": 10, "devmem": 24000, "devcore": 100, "type": "NVIDIA L4", "health": true}]
spec:
  taints: [{key: shared-gpus, effect: NoSchedule}]
status:
  allocatable: {cpu: "16", memory: 64Gi, pods: "110", nvidia.com/gpu: "20"}
