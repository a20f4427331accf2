# A job whose priority is below 100 is preemptible, unless it says otherwise.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: train
value: 50
description: Batch work. It may use surplus, and may be evicted.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: build-preemptible
value: 75
description: Interactive work that may use surplus, and may be evicted.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: build
value: 100
description: Interactive work. It stays within its queue's quota, and is not evicted.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: inference
value: 125
description: Serving. It stays within its queue's quota, and is not evicted.
