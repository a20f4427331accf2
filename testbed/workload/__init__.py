"""A seeded, made-up cluster under steady load, for long histories that use every feature."""
