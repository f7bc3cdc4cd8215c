"""Generates text with a partitioned decoder: continuous batching, prefix reuse and sampling."""

from autoparallel.generation.completion import Completion
from autoparallel.generation.engine import Engine
from autoparallel.generation.sampling_params import SamplingParams

__all__ = ["Completion", "Engine", "SamplingParams"]
