"""Reverse-mode automatic differentiation that emits standard ONNX ops. Each op's gradient is defined in `ops/`."""

from autoparallel.autodiff.activity import find_active_values
from autoparallel.autodiff.backward import NoGradientError, differentiate
from autoparallel.autodiff.builder import Dim, GraphBuilder, SymbolicTensor
from autoparallel.autodiff.registry import ForwardCall, Gradients, decomposes, differentiates, register_zero_gradient

__all__ = [
    "Dim",
    "ForwardCall",
    "Gradients",
    "GraphBuilder",
    "NoGradientError",
    "SymbolicTensor",
    "decomposes",
    "differentiate",
    "differentiates",
    "find_active_values",
    "register_zero_gradient",
]
