# Expected: both workers pending. minAvailable 2 is the number of workers, and only one fits. With a delayed
#   launcher the minimum is min(minAvailable, workers).
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata: {name: mpi, uid: uid-mpi}
spec:
  launcherCreationPolicy: WaitForWorkersReady
  mpiReplicaSpecs:
    Launcher: {replicas: 1}
    Worker: {replicas: 2}
  runPolicy:
    schedulingPolicy: {minAvailable: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: mpi-worker-0
  labels: {training.kubeflow.org/job-role: worker, training.kubeflow.org/replica-type: worker}
  ownerReferences:
  - {apiVersion: kubeflow.org/v2beta1, kind: MPIJob, controller: true, name: mpi, uid: uid-mpi}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
status: {phase: Pending}
---
apiVersion: v1
kind: Pod
metadata:
  name: mpi-worker-1
  labels: {training.kubeflow.org/job-role: worker, training.kubeflow.org/replica-type: worker}
  ownerReferences:
  - {apiVersion: kubeflow.org/v2beta1, kind: MPIJob, controller: true, name: mpi, uid: uid-mpi}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
status: {phase: Pending}
