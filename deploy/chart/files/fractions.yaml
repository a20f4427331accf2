# What the reservation pods of GPU fractions need. Without the chart, bind the role
# headrace-fractions in the namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: headrace-reservations
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: headrace-reservation
# The highest that is not critical. A kubelet would kill other pods to admit a critical one.
value: 1000000000
preemptionPolicy: Never
description: Keeps other schedulers from preempting a pod that holds a shared GPU.
---
# A drain waits for each reservation, which goes by itself after the last pod that shares its card.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reservations
  namespace: headrace-reservations
spec:
  # Pods without a scalable controller can be covered only by a number, so this one means all.
  minAvailable: 1000000
  selector:
    matchExpressions:
      - {key: headrace.io/reserved-card, operator: Exists}
