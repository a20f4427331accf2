# headrace plan examples/reservations.yaml --now 2026-06-05T07:00:00Z
apiVersion: headrace.io/v1alpha1
kind: Reservation
metadata: {name: friday-demo}
spec:
  start: 2026-06-05T09:00:00Z
  end: 2026-06-05T17:00:00Z
  nodes: [h100-1]
  queues: [serving]
---
apiVersion: v1
kind: Node
metadata: {name: h100-1}
status:
  allocatable: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: research}
spec:
  resources: {gpu: {quota: 8}}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: serving}
spec:
  resources: {gpu: {quota: 8}}
---
# It was there first, and its limit runs half an hour into the Reservation.
apiVersion: v1
kind: Pod
metadata:
  name: train
  namespace: research
  labels: {kai.scheduler/queue: research}
  annotations: {headrace.io/time-limit: 4h}
spec:
  schedulerName: headrace
  nodeName: h100-1
  containers:
    - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}
status: {phase: Running, startTime: 2026-06-05T05:30:00Z}
---
apiVersion: v1
kind: Pod
metadata:
  name: eval
  namespace: research
  labels: {kai.scheduler/queue: research, kai.scheduler/preemptibility: non-preemptible}
  annotations: {headrace.io/time-limit: 90m}
spec:
  schedulerName: headrace
  containers:
    - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep
  namespace: research
  labels: {kai.scheduler/queue: research, kai.scheduler/preemptibility: preemptible}
spec:
  schedulerName: headrace
  containers:
    - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}
---
apiVersion: v1
kind: Pod
metadata:
  name: finetune
  namespace: research
  labels: {kai.scheduler/queue: research, kai.scheduler/preemptibility: non-preemptible}
spec:
  schedulerName: headrace
  containers:
    - {name: main, image: trainer, resources: {limits: {nvidia.com/gpu: 2}}}
