"""The tree of queues, and each one's share of the cluster."""
