# Expected: neither pod is bound: master and worker both wait for init, are created together, and there is 1 GPU.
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
  startupPolicy: {startupPolicyOrder: AnyOrder}
  replicatedJobs:
  - name: init
    template:
      spec: {}
  - name: master
    dependsOn:
    - {name: init, status: Complete}
    template:
      spec: {}
  - name: worker
    dependsOn:
    - {name: init, status: Complete}
    template:
      spec: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: js-master-0
  uid: u-js-master-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: master}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: js, uid: u-js, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: js-master-0-0
  uid: u-js-master-0-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: master}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: js-master-0, uid: u-js-master-0, controller: true}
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
  name: js-worker-0
  uid: u-js-worker-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: worker}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: js, uid: u-js, controller: true}
spec: {}
---
apiVersion: v1
kind: Pod
metadata:
  name: js-worker-0-0
  uid: u-js-worker-0-0
  labels: {jobset.sigs.k8s.io/replicatedjob-name: worker}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, name: js-worker-0, uid: u-js-worker-0, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
