"""What the log means. It changes only behind a new format level."""
