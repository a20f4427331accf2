"""Where a pod may go, and where it goes best, worked out for all nodes at once."""
