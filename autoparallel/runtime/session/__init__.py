"""The client API for inference: `Session` and `State`, which turn requests into jobs for an executor."""
