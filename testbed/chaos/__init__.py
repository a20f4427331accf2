"""Real processes on real servers, under a load, for tests that break them."""
