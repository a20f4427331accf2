"""Evicting for pending jobs: rules say who may be a victim, and one search takes victims."""
