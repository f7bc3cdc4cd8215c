"""Checks an output directory against the reference (the unsplit model), or against expected outputs."""

from autoparallel.verification.check import verify
from autoparallel.verification.comparison import Comparison
from autoparallel.verification.report import Report

__all__ = ["Comparison", "Report", "verify"]
