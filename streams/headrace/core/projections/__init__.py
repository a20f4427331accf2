"""Views of the ledger that make deciding quick: jobs, queue shares, and columns of nodes."""
