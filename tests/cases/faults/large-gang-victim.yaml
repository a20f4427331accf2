# Expected: small is evicted: it has the gang's queue and priority, and frees enough at a cost of 1 GPU.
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
apiVersion: v1
kind: Node
metadata: {name: n3}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata: {name: n4}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata: {name: n5}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '1'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 33, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: small}
spec: {queue: q, priorityClassName: p50, minMember: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: small
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: small}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '1'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '1'}
  nodeName: n5
status: {phase: Running}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: big}
spec: {queue: q, priorityClassName: p50, minMember: 4}
---
apiVersion: v1
kind: Pod
metadata:
  name: big-0
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: big}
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
apiVersion: v1
kind: Pod
metadata:
  name: big-1
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: big}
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
apiVersion: v1
kind: Pod
metadata:
  name: big-2
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: big}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n3
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: big-3
  labels: {kai.scheduler/queue: q}
  annotations: {pod-group-name: big}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n4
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
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '1'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '1'}
status: {phase: Pending}
