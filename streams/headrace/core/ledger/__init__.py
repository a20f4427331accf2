"""The objects as they were logged, who holds what on each node, and the chain of records."""
