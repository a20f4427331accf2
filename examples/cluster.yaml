# Three nodes and the work that wants them. Try: headrace plan examples/cluster.yaml
apiVersion: v1
kind: Node
metadata:
  name: a100-1
  labels: {nvidia.com/gpu.product: A100}
status:
  allocatable: {cpu: "96", memory: 768Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: a100-2
  labels: {nvidia.com/gpu.product: A100}
status:
  allocatable: {cpu: "96", memory: 768Gi, pods: "110", nvidia.com/gpu: "8"}
---
apiVersion: v1
kind: Node
metadata:
  name: t4-1
  labels: {nvidia.com/gpu.product: T4}
status:
  allocatable: {cpu: "32", memory: 128Gi, pods: "110", nvidia.com/gpu: "2"}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: research}
spec:
  parallelism: 3
  template:
    spec:
      schedulerName: headrace
      restartPolicy: Never
      nodeSelector: {nvidia.com/gpu.product: A100}
      containers:
        - name: main
          image: example.com/train
          resources:
            limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: serving}
spec:
  replicas: 2
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      schedulerName: headrace
      nodeSelector: {nvidia.com/gpu.product: T4}
      containers:
        - name: main
          image: example.com/chat
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
---
# It comes last, when no node has eight free cards any more.
apiVersion: v1
kind: Pod
metadata: {name: finetune, namespace: research}
spec:
  schedulerName: headrace
  containers:
    - name: main
      image: example.com/finetune
      resources:
        limits: {cpu: "32", memory: 256Gi, nvidia.com/gpu: "8"}
