"""The informer: from the API server's watches to each pool's log."""
