# One node that is busy until 14:00, and two pods that wait for it. Try:
#   headrace plan examples/forecast.yaml --now 2026-06-01T12:00:00Z
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: "96", memory: 1Ti, pods: "110", nvidia.com/gpu: "8"}
  conditions: [{type: Ready, status: "True"}]
---
apiVersion: v1
kind: Pod
metadata: {name: running}
spec:
  schedulerName: headrace
  nodeName: n1
  activeDeadlineSeconds: 10800
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: 8}}}]
status: {phase: Running, startTime: "2026-06-01T11:00:00Z"}
---
apiVersion: v1
kind: Pod
metadata:
  name: tune
  annotations: {headrace.io/time-limit: 1h}
spec:
  schedulerName: headrace
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations: {headrace.io/time-limit: 8h}
spec:
  schedulerName: headrace
  containers: [{name: main, image: train, resources: {limits: {nvidia.com/gpu: 8}}}]
