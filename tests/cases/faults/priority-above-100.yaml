# Expected: urgent preempts batch, as under kube-scheduler. There are no Queue objects, so nobody has chosen
#   KAI's rule that 100 and above is non-preemptible.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '64', memory: 512Gi, pods: '110', nvidia.com/gpu: '8'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: p1000}
value: 1000
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: p100000}
value: 100000
---
apiVersion: v1
kind: Pod
metadata: {name: batch}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  nodeName: n1
  priorityClassName: p1000
  priority: 1000
status: {phase: Running}
---
apiVersion: v1
kind: Pod
metadata: {name: urgent}
spec:
  schedulerName: headrace
  containers:
  - name: main
    image: none
    resources:
      limits: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
      requests: {cpu: '1', memory: 1G, nvidia.com/gpu: '8'}
  priorityClassName: p100000
  priority: 100000
status: {phase: Pending}
