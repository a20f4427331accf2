"""The processor: from the log to the tables and snapshots."""
