apiVersion: v2
name: headrace
description: A GPU scheduler for Kubernetes whose every decision can be replayed.
version: 0.2.0
appVersion: 0.2.0
# The first release in which a webhook's matchConditions are stable.
kubeVersion: ">=1.30.0-0"
