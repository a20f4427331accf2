"""Reports from the runs of pods: `jobs` and `usage`."""
