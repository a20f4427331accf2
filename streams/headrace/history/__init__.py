"""Reading a recorded log."""
