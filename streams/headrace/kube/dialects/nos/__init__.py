"""nos: cards that are cut into MIG instances or MPS slices on demand."""
