# Expected: the cleanup pod, which KubeRay makes after head and workers are gone, is bound alone.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '8'}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ft
  uid: u-ft
  deletionTimestamp: '2026-01-01T00:00:00Z'
  finalizers: [ray.io/gcs-ft-redis-cleanup-finalizer]
spec:
  enableInTreeAutoscaling: true
  headGroupSpec: {}
  workerGroupSpecs:
  - {groupName: gpu, replicas: 1, minReplicas: 1, maxReplicas: 10}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ft-redis-cleanup
  uid: u-ft-redis-cleanup
  labels: {ray.io/group: headgroup, ray.io/node-type: redis-cleanup}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: ft, uid: u-ft, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: ft-redis-cleanup-x
  uid: u-ft-redis-cleanup-x
  labels: {ray.io/group: headgroup, ray.io/node-type: redis-cleanup}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: ft-redis-cleanup, uid: u-ft-redis-cleanup, controller: true}
spec:
  schedulerName: headrace
  containers:
  - {name: c, image: x}
