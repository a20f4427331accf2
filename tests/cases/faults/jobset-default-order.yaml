# Expected: neither pod is bound: with no startupPolicy a JobSet is AnyOrder, so one gang of 2, and there is 1 GPU.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '1'}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: js, uid: u-js}
spec:
  replicatedJobs:
  - name: a
    template:
      spec: {}
  - name: b
    template:
      spec: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: js-a-0
  uid: u-js-a-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: a}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: js, uid: u-js, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: js-a-0-0
  uid: u-js-a-0-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: a}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: js-a-0, uid: u-js-a-0, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: js-b-0
  uid: u-js-b-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: b}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: js, uid: u-js, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: js-b-0-0
  uid: u-js-b-0-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: b}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: js-b-0, uid: u-js-b-0, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
