"""The segment executor, the portable reference: one session for each run of nodes between communication ops."""
