"""The `value` policy: a pod goes where a node loses the least worth to the pods still to come."""
