"""What the `value` policy has learned of the workload, and what that makes each node worth."""
