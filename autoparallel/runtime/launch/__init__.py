"""Starts worker processes and cleans up after them."""
