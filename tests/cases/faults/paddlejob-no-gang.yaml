# Expected: neither pod is bound, as for TFJob, XGBoostJob and JAXJob of the same operator: 2 workers, 1 GPU.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '1'}
---
apiVersion: kubeflow.org/v1
kind: PaddleJob
metadata:
  name: pad
  uid: u-pad
  labels: {kai.scheduler/queue: q}
spec:
  paddleReplicaSpecs:
    Worker: {replicas: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: w-0
  uid: u-w-0
  labels: {training.kubeflow.org/replica-type: worker}
  ownerReferences:
  - {apiVersion: kubeflow.org/v1, kind: PaddleJob, name: pad, uid: u-pad, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: w-1
  uid: u-w-1
  labels: {training.kubeflow.org/replica-type: worker}
  ownerReferences:
  - {apiVersion: kubeflow.org/v1, kind: PaddleJob, name: pad, uid: u-pad, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
