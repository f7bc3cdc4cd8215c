"""Serves sessions over HTTP with the Open Inference Protocol. Requires the extra `serve`."""
