"""The binder: from commands to API calls, and their outcomes back to the log."""
