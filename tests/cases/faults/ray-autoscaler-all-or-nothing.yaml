# Expected: w-1 is bound on the free GPU; w-2 and w-3 wait. minReplicas is 0, so no worker is part of the minimum.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '2'}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: serve, uid: u-serve}
spec:
  enableInTreeAutoscaling: true
  headGroupSpec: {}
  workerGroupSpecs:
  - {groupName: gpu, replicas: 4, minReplicas: 0, maxReplicas: 10}
---
apiVersion: v1
kind: Pod
metadata:
  name: head
  uid: u-head
  labels: {ray.io/group: headgroup, ray.io/node-type: head}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: serve, uid: u-serve, controller: true}
spec:
  schedulerName: headrace
  containers:
  - {name: c, image: x}
  nodeName: n1
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: w-0
  uid: u-w-0
  labels: {ray.io/group: gpu, ray.io/node-type: worker}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: serve, uid: u-serve, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
  nodeName: n1
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata:
  name: w-1
  uid: u-w-1
  labels: {ray.io/group: gpu, ray.io/node-type: worker}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: serve, uid: u-serve, controller: true}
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
  name: w-2
  uid: u-w-2
  labels: {ray.io/group: gpu, ray.io/node-type: worker}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: serve, uid: u-serve, controller: true}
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
  name: w-3
  uid: u-w-3
  labels: {ray.io/group: gpu, ray.io/node-type: worker}
  ownerReferences:
  - {apiVersion: ray.io/v1, kind: RayCluster, name: serve, uid: u-serve, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
