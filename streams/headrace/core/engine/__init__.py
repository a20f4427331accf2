"""Makes the next decision from a state. It may change freely, with `ENGINE_VERSION`."""
