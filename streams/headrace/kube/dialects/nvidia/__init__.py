"""NVIDIA's own device plugin: whole cards, replicas and static MIG instances."""
