"""One node's cards, shares and slices, and what they cost a queue."""
