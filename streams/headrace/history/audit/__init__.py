"""Checking a log with accounts of its own, and listing what it holds."""
