"""The steps of a cycle. They change the state only through `Cycle`, which takes it all back."""
