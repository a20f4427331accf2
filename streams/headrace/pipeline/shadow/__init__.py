"""Following a cluster that another scheduler runs."""
