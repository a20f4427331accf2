"""Jobs: pods that are scheduled as one, and how pods come to belong to them."""
