"""Rerunning a recorded history under other queues, nodes or policy."""
