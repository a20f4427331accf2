# Quotas by GPU model. Try: headrace plan examples/queue-policies.yaml
apiVersion: v1
kind: Node
metadata: {name: a100, labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}}
status: {allocatable: {cpu: "96", memory: 1Ti, nvidia.com/gpu: "8"}}
---
apiVersion: v1
kind: Node
metadata: {name: h100, labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
status: {allocatable: {cpu: "96", memory: 1Ti, nvidia.com/gpu: "8"}}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: vision}
spec:
  resources:
    gpu: {quota: 4, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1}
    memory: {quota: -1, limit: -1}
---
apiVersion: headrace.io/v1alpha1
kind: QueuePolicy
metadata: {name: vision}
spec:
  namespaces: [vision]
  models:
    "*H100*": {quota: 4, limit: 4}
  budget: {gpuHours: 2000, per: month}
---
# It could use either model, and takes the one of which its queue has a quota.
apiVersion: v1
kind: Pod
metadata: {name: first, namespace: vision, labels: {kai.scheduler/queue: vision}}
spec:
  schedulerName: headrace
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: "4"}}}]
---
# The limit sends it to the other model, where it borrows.
apiVersion: v1
kind: Pod
metadata: {name: second, namespace: vision, labels: {kai.scheduler/queue: vision}}
spec:
  schedulerName: headrace
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: "4"}}}]
---
# It insists on an H100, and waits.
apiVersion: v1
kind: Pod
metadata: {name: third, namespace: vision, labels: {kai.scheduler/queue: vision}}
spec:
  schedulerName: headrace
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: "4"}}}]
---
# Its namespace may not use the queue.
apiVersion: v1
kind: Pod
metadata: {name: guest, namespace: speech, labels: {kai.scheduler/queue: vision}}
spec:
  schedulerName: headrace
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: "1"}}}]
