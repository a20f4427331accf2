# Expected: low is evicted from the CPU node, and urgent waits on the GPU node.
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
metadata:
  name: gpu
  labels: {topology.kubernetes.io/zone: a}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: cpu
  labels: {topology.kubernetes.io/zone: a}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 8, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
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
      limits: {cpu: '1', memory: 1G}
      requests: {cpu: '1', memory: 1G}
  nodeName: cpu
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
      - labelSelector:
          matchLabels: {app: urgent}
        topologyKey: topology.kubernetes.io/zone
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
  labels: {kai.scheduler/queue: q, app: urgent}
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
