"""Choosing one pod's node: filters and scores, for all nodes at once."""
