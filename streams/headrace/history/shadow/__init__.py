"""Holding another scheduler's placements against the ones that the core would have made."""
