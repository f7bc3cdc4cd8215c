"""`ProcessGroup` and its backends: collectives on numpy arrays."""
