"""Rewrites a model into a training step.

The weights and optimizer moments become inputs. The loss and their updated values become outputs.
"""

from autoparallel.compiler.training_step.master_weights import SliceCoverageError
from autoparallel.compiler.training_step.preparation import PreparedModel, prepare_model
from autoparallel.compiler.training_step.source import SourceModel
from autoparallel.compiler.training_step.step import build_step

__all__ = ["PreparedModel", "SliceCoverageError", "SourceModel", "build_step", "prepare_model"]
