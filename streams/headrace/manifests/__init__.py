"""Manifests and `kubectl get` dumps, read as the cluster that they describe."""
