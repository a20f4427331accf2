"""A working day in a small made-up cluster, played through the real core and then told."""
