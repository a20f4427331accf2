"""The pure core: `fold` advances the state, and `decide` reads it."""
