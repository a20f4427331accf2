"""One process of `headrace run`: which roles it has, and when they start and stop."""
