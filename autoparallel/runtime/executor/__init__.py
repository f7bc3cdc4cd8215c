"""Starts the workers of a job and runs commands on them."""
