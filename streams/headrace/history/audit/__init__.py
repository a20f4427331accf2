"""Checking a log with books of its own, and listing what it holds."""
