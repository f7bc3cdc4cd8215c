"""The time and memory models of a plan."""
