"""One informer for several node pools, each with a log of its own."""
