# Expected: both keep running: nothing would replace bare, and web-0 asks not to be disrupted.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '2'}
---
apiVersion: v1
kind: Node
metadata: {name: n2}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '2'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: q}
spec:
  resources:
    gpu: {quota: 4, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: web, uid: u-web}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: bare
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
  name: web-0
  labels: {kai.scheduler/queue: q}
  annotations: {karpenter.sh/do-not-disrupt: 'true'}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: web, uid: u-web, controller: true}
spec:
  schedulerName: headrace
  nodeName: n2
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
---
apiVersion: v1
kind: Pod
metadata:
  name: new
  labels: {kai.scheduler/queue: q}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '2'}
