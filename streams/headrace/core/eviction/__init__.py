"""Making room for a job by evicting others: whom, in what order, and by which rule."""
