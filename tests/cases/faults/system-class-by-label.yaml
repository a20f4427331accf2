# Expected: old keeps running. A label cannot grant a system class.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '1'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 1, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: system-node-critical}
value: 2000001000
---
apiVersion: v1
kind: Pod
metadata:
  name: old
  labels: {kai.scheduler/queue: q}
spec:
  schedulerName: headrace
  nodeName: n1
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata:
  name: new
  labels: {kai.scheduler/queue: q, priorityClassName: system-node-critical}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
