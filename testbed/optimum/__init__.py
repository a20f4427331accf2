"""Small worlds, an exact solver for them, and the engine's answers beside the solver's."""
