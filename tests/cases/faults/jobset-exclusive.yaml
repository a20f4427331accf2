# Expected: the leader (index 0) binds. Under exclusive placement JobSet admits the followers only once it has
#   a node.
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {rack: r1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: n2
  labels: {rack: r1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
  annotations: {alpha.jobset.sigs.k8s.io/exclusive-topology: rack}
  uid: uid-train
spec:
  replicatedJobs:
  - name: w
    replicas: 1
    template:
      spec: {parallelism: 2, completions: 2, completionMode: Indexed}
  startupPolicy: {startupPolicyOrder: AnyOrder}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-w-0
  labels: {jobset.sigs.k8s.io/jobset-name: train, jobset.sigs.k8s.io/replicatedjob-name: w, jobset.sigs.k8s.io/job-index: '0'}
  annotations: {alpha.jobset.sigs.k8s.io/exclusive-topology: rack}
  ownerReferences:
  - {apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, controller: true, name: train, uid: uid-train}
  uid: uid-train-w-0
spec: {parallelism: 2, completions: 2, completionMode: Indexed}
---
apiVersion: v1
kind: Pod
metadata:
  name: train-w-0-0
  labels: {jobset.sigs.k8s.io/jobset-name: train, jobset.sigs.k8s.io/replicatedjob-name: w, jobset.sigs.k8s.io/job-index: '0',
    batch.kubernetes.io/job-completion-index: '0'}
  annotations: {alpha.jobset.sigs.k8s.io/exclusive-topology: rack, batch.kubernetes.io/job-completion-index: '0'}
  ownerReferences:
  - {apiVersion: batch/v1, kind: Job, controller: true, name: train-w-0, uid: uid-train-w-0}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
status: {phase: Pending}
