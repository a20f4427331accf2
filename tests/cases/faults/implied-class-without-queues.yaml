# Expected: bare keeps running. Nobody set a priority, and there are no Queues.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '1'}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: train}
value: 50
---
apiVersion: batch/v1
kind: Job
metadata: {name: c, uid: u-c}
spec:
  template:
    spec:
      containers:
      - {name: c}
---
apiVersion: v1
kind: Pod
metadata: {name: bare}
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
  name: c-0
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: c, uid: u-c, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
