"""Runs the training step in an output directory, writes checkpoints, and exports the trained model."""

from autoparallel.training.trainer import Trainer

__all__ = ["Trainer"]
