"""A cluster of real kubelets, in namespaces of its own. It needs root."""
