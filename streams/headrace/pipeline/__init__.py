"""The four roles, and the shells that run them."""
