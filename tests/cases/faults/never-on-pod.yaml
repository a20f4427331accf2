# Expected: polite stays pending and low keeps running. This is what a dump of nodes and pods looks like,
#   without the classes.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata: {name: low}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n1
  priorityClassName: batch
  priority: 10
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata: {name: polite}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  priorityClassName: patient
  priority: 60
  preemptionPolicy: Never
status: {phase: Pending}
