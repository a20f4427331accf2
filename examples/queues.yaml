# Vision has borrowed all of Research's quota, and Research wants it back for a gang.
# Try: headrace plan examples/queues.yaml, and again with --no-evictions
apiVersion: v1
kind: Node
metadata: {name: gpu-1}
status:
  allocatable: {cpu: "48", memory: 384Gi, pods: "110", nvidia.com/gpu: "4"}
---
apiVersion: v1
kind: Node
metadata: {name: gpu-2}
status:
  allocatable: {cpu: "48", memory: 384Gi, pods: "110", nvidia.com/gpu: "4"}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: research}
spec:
  resources:
    gpu: {quota: 4, overQuotaWeight: 1}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: vision}
spec:
  resources:
    gpu: {quota: 4, overQuotaWeight: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-0
  namespace: vision
  creationTimestamp: "2026-01-15T07:00:00Z"
  labels: {app: sweep, kai.scheduler/queue: vision}
spec:
  schedulerName: headrace
  nodeName: gpu-1
  containers:
    - name: main
      image: example.com/sweep
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-1
  namespace: vision
  creationTimestamp: "2026-01-15T08:00:00Z"
  labels: {app: sweep, kai.scheduler/queue: vision}
spec:
  schedulerName: headrace
  nodeName: gpu-1
  containers:
    - name: main
      image: example.com/sweep
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: render-0
  namespace: vision
  creationTimestamp: "2026-01-15T09:00:00Z"
  labels: {app: render, kai.scheduler/queue: vision}
spec:
  schedulerName: headrace
  nodeName: gpu-2
  containers:
    - name: main
      image: example.com/render
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: render-1
  namespace: vision
  creationTimestamp: "2026-01-15T10:00:00Z"
  labels: {app: render, kai.scheduler/queue: vision}
spec:
  schedulerName: headrace
  nodeName: gpu-2
  containers:
    - name: main
      image: example.com/render
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
status: {phase: Running}
---
# The youngest pods would go first, but this lets only one of those two go.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: render, namespace: vision}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: render}
---
apiVersion: scheduling.run.ai/v2alpha2
kind: PodGroup
metadata: {name: train, namespace: research}
spec: {queue: research, minMember: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-0
  namespace: research
  annotations: {pod-group-name: train}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/train
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-1
  namespace: research
  annotations: {pod-group-name: train}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/train
      resources:
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "2"}
