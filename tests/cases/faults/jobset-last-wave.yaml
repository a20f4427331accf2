# Expected: the last pod binds. The Job's status has 2 of 3 completions, whose pods were collected, so no
#   other pod will come.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: sweep, uid: uid-sweep}
spec:
  replicatedJobs:
  - name: w
    replicas: 1
    template:
      spec: {parallelism: 2, completions: 3, completionMode: Indexed}
  startupPolicy: {startupPolicyOrder: AnyOrder}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep-w-0
  labels: {jobset.sigs.k8s.io/jobset-name: sweep, jobset.sigs.k8s.io/replicatedjob-name: w, jobset.sigs.k8s.io/job-index: '0'}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, controller: true, name: sweep, uid: uid-sweep}
  uid: uid-sweep-w-0
spec: {parallelism: 2, completions: 3, completionMode: Indexed}
status: {succeeded: 2, active: 1, completedIndexes: 0-1}
---
apiVersion: v1
kind: Pod
metadata:
  name: sweep-w-0-2
  labels: {jobset.sigs.k8s.io/jobset-name: sweep, jobset.sigs.k8s.io/replicatedjob-name: w, jobset.sigs.k8s.io/job-index: '0',
    batch.kubernetes.io/job-completion-index: '2'}
  annotations: {batch.kubernetes.io/job-completion-index: '2'}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, controller: true, name: sweep-w-0, uid: uid-sweep-w-0}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '4'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '4'}
status: {phase: Pending}
