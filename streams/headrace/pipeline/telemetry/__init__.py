"""What a running process tells its operators: metrics, liveness and readiness."""
