"""A state as lines of JSON, and back. Indexes are not stored: the core's own code rebuilds them."""
