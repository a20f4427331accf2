# Expected: p binds. A quota with no limit has no limit, and unnamed CPU and memory are not governed.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '4'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: p
  labels: {kai.scheduler/queue: q}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
