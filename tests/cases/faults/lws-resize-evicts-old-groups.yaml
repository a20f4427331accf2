# Expected: group 0 (made with size 2, as its pods' annotation says) serves on until the rolling update to size 3 reaches it.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '8'}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: llm, uid: u-llm}
spec:
  replicas: 2
  leaderWorkerTemplate: {size: 3}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: llm
  uid: u-sts
  labels: {leaderworkerset.sigs.k8s.io/name: llm}
  ownerReferences:
  - {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: llm, uid: u-llm, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-0
  uid: u-llm-0
  labels: {leaderworkerset.sigs.k8s.io/name: llm, leaderworkerset.sigs.k8s.io/group-index: '0', leaderworkerset.sigs.k8s.io/worker-index: '0'}
  annotations: {leaderworkerset.sigs.k8s.io/size: '2'}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: llm, uid: u-sts, controller: true}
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
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: llm-0
  uid: u-ws
  labels: {leaderworkerset.sigs.k8s.io/name: llm}
  ownerReferences:
  - {apiVersion: v1, kind: Pod, name: llm-0, uid: u-llm-0, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: llm-0-1
  uid: u-llm-0-1
  labels: {leaderworkerset.sigs.k8s.io/name: llm, leaderworkerset.sigs.k8s.io/group-index: '0', leaderworkerset.sigs.k8s.io/worker-index: '1'}
  annotations: {leaderworkerset.sigs.k8s.io/size: '2'}
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: llm-0, uid: u-ws, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
  nodeName: n1
status: {phase: Running}
