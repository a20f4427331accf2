# Expected: a-0 and b-0 keep running, and c-0 is pending. Nobody agreed to be moved, and the move fails the
#   Job.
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
apiVersion: batch/v1
kind: Job
metadata: {name: a, uid: u-a}
spec:
  backoffLimit: 0
  template:
    spec:
      containers:
      - {name: c}
---
apiVersion: batch/v1
kind: Job
metadata: {name: b, uid: u-b}
spec:
  backoffLimit: 0
  template:
    spec:
      containers:
      - {name: c}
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
metadata:
  name: a-0
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: a, uid: u-a, controller: true}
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
  name: b-0
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: b, uid: u-b, controller: true}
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
  name: c-0
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: c, uid: u-c, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '2'}
