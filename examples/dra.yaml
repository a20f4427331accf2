# One node whose driver publishes two GPUs, and four pods that claim them.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  allocatable: {cpu: "32", memory: 256Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  selectors:
    - cel: {expression: "device.driver == 'gpu.nvidia.com'"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: n1-gpus}
spec:
  driver: gpu.nvidia.com
  nodeName: n1
  pool: {name: n1, generation: 1, resourceSliceCount: 1}
  devices:
    - name: gpu-0
      attributes: {type: {string: gpu}, productName: {string: NVIDIA L4}}
      capacity: {memory: {value: 24Gi}}
    - name: gpu-1
      attributes: {type: {string: gpu}, productName: {string: NVIDIA H100}}
      capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: large-gpu}
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('40Gi'))
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 2
  template:
    spec:
      schedulerName: headrace
      restartPolicy: Never
      resourceClaims: [{name: gpu, resourceClaimTemplateName: large-gpu}]
      containers:
        - {name: main, image: trainer, resources: {claims: [{name: gpu}]}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: one-for-all}
spec:
  devices:
    requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: notebook}
spec:
  parallelism: 2
  template:
    spec:
      schedulerName: headrace
      restartPolicy: Never
      resourceClaims: [{name: gpu, resourceClaimName: one-for-all}]
      containers:
        - {name: main, image: notebook, resources: {claims: [{name: gpu}]}}
