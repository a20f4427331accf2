"""The optional admission webhook, which fills in what the node agents need of a pod."""
