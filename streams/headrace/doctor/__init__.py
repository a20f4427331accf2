"""Whether the roles could run: checks that change nothing, each with its remedy."""
