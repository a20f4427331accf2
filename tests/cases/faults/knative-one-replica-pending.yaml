# Expected: s0 and s1 keep serving.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '2'}
---
apiVersion: serving.knative.dev/v1
kind: Revision
metadata:
  name: rev
  uid: u-rev
  annotations: {autoscaling.knative.dev/min-scale: '3'}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: s0
  ownerReferences:
  - {apiVersion: serving.knative.dev/v1, kind: Revision, name: rev, uid: u-rev, controller: true}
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
  name: s1
  ownerReferences:
  - {apiVersion: serving.knative.dev/v1, kind: Revision, name: rev, uid: u-rev, controller: true}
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
  name: s2
  ownerReferences:
  - {apiVersion: serving.knative.dev/v1, kind: Revision, name: rev, uid: u-rev, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
