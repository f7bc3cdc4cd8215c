"""Runs the steps of the generation engine on one rank."""
