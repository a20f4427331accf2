# Generated from the chart by deploy/generate.py.
# What the informer and the binder need for whole cards. The others are optional.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace
rules:
  # The informer.
  - apiGroups: [""]
    resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, pods]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups, priorityclasses, workloads]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [scheduling.run.ai]
    resources: [podgroups, queues]
    verbs: [list, watch]
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [kai.scheduler]
    resources: [topologies]
    verbs: [list, watch]
  - apiGroups: [headrace.io]
    resources: [nextjobs, queuepolicies, reservations]
    verbs: [list, watch]
  # The owners of pods.
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [cronjobs, jobs]
    verbs: [list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, mxjobs, notebooks, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [list, watch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [list, watch]
  - apiGroups: [ray.io]
    resources: [rayclusters, raycronjobs, rayjobs, rayservices]
    verbs: [list, watch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  - apiGroups: [disaggregatedset.x-k8s.io]
    resources: [disaggregatedsets]
    verbs: [list, watch]
  - apiGroups: [serving.knative.dev]
    resources: [configurations, revisions, services]
    verbs: [list, watch]
  - apiGroups: [argoproj.io]
    resources: [workflows]
    verbs: [list, watch]
  # The binder.
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes, pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [events, pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes, pods/status]
    verbs: [patch]
  # To allocate claims. It creates and deletes only those for pods' extended resources.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, delete, get, patch, update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding, resourceclaims/status]
    verbs: [update]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [get]
  - apiGroups: [scheduling.run.ai]
    resources: [podgroups/status, queues/status]
    verbs: [get, patch]
  - apiGroups: [headrace.io]
    resources: [nextjobs/status, reservations/status]
    verbs: [get, patch]
  # For their phase. Volcano's CRD has no subresource for the status.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get, patch]
  # To evict a pod without failing its job.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
---
# For standbys, on Kafka. Bind it with a RoleBinding in --lease-namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-leases
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, get, patch]
---
# For Karpenter.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-karpenter
rules:
  # To keep it from removing a node that a pod is nominated to.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
# For HAMi.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-hami
rules:
  # The other pods of a node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # The node's lock.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
# For nos.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-nos
rules:
  # The other pods of a node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # The node's plan.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
# For nos with MPS. Bind it with a RoleBinding beside --mps-config-map.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-nos-mps
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["nos-device-plugin-configs"]
    verbs: [get, patch]
---
# For fractions. Bind it with a RoleBinding in --reservation-namespace,
# and never cluster-wide: whoever can create pods in a namespace can read its secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headrace-fractions
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
