# Expected: urgent preempts low and waits on n2. The room of a pod that is days past its deletion deadline is
#   not counted on.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: p50}
value: 50
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: p75}
value: 75
---
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata: {name: n2}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 16, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: stuck
  labels: {kai.scheduler/queue: q}
  deletionTimestamp: '2026-05-28T09:00:00Z'
  deletionGracePeriodSeconds: 30
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n1
status: {phase: Running}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: low}
spec: {queue: q, priorityClassName: p50, minMember: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: low
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: low}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n2
status: {phase: Running}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: urgent}
spec: {queue: q, priorityClassName: p75, minMember: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: urgent
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: urgent}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
status: {phase: Pending}
