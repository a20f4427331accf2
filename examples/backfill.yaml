# As of 2026-06-01T12:00:00Z, the node is kept for "large", and only "short" ends in time to use it.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Pod
metadata: {name: running}
spec:
  schedulerName: headrace
  nodeName: n1
  activeDeadlineSeconds: 28800
  containers: [{name: main, resources: {limits: {nvidia.com/gpu: 4}}}]
status: {phase: Running, startTime: "2026-06-01T06:00:00Z"}
---
apiVersion: v1
kind: Pod
metadata:
  name: large
  creationTimestamp: "2026-06-01T07:00:00Z"
  annotations: {headrace.io/time-limit: 4h}
spec:
  schedulerName: headrace
  containers: [{name: main, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: long
  annotations: {headrace.io/time-limit: 6h}
spec:
  schedulerName: headrace
  containers: [{name: main, resources: {limits: {nvidia.com/gpu: 1}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: short
  annotations: {headrace.io/time-limit: 1h}
spec:
  schedulerName: headrace
  containers: [{name: main, resources: {limits: {nvidia.com/gpu: 1}}}]
