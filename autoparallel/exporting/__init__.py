"""Converts an output directory into ONNX files that run without autoparallel."""

from autoparallel.exporting.export import export_ranks, export_stages

__all__ = ["export_ranks", "export_stages"]
