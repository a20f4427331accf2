# Expected: the executor runs in queue "data", as its topmost owner, the driver pod, says.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: '32', memory: 128Gi, pods: '110', nvidia.com/gpu: '2'}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: data}
spec:
  resources:
    gpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: etl-driver
  uid: u-etl-driver
  labels: {spark-app-name: etl, spark-app-selector: spark-1, spark-role: driver, kai.scheduler/queue: data}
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
  name: etl-exec-1
  uid: u-etl-exec-1
  labels: {spark-app-name: etl, spark-app-selector: spark-1, spark-role: executor}
  ownerReferences:
  - {apiVersion: v1, kind: Pod, name: etl-driver, uid: u-etl-driver, controller: true}
spec:
  schedulerName: headrace
  containers:
  - name: c
    image: x
    resources:
      limits: {nvidia.com/gpu: 1}
