"""Keeping up with a log that may be trimmed or lost."""
