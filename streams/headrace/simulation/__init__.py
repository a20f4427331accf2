"""A simulated cluster and workloads, driving the real core."""
