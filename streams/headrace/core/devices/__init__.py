"""Cards, shares and slices: which ones a pod can have on a node, and what they cost."""
