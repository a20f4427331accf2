# Expected: the placeholder is evicted, as kube-scheduler would: it has a negative priority so that real work
#   can take its place.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '1'}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: spare}
value: -10
---
apiVersion: v1
kind: Pod
metadata: {name: placeholder}
spec:
  schedulerName: default-scheduler
  nodeName: n1
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
  priorityClassName: spare
---
apiVersion: v1
kind: Pod
metadata: {name: real}
spec:
  schedulerName: headrace
  containers:
  - name: c
    resources:
      limits: {cpu: '1', nvidia.com/gpu: '1'}
