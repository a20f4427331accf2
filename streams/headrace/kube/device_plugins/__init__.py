"""One adapter for each device plugin: it reads nodes and pods, and delivers binds."""
