"""Support for ONNX Runtime's `RunOptions`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.onnx_graph.trivial_session import get_trivial_session


def build_termination_check(options: Any) -> Callable[[], None] | None:
    """Return a function that raises once `options.terminate` is set, or None if `options` is None.

    Raise InputError if a LoRA adapter is active. No other run option changes a result.
    """
    if options is None:
        return None
    if type(options).__name__ != "RunOptions":
        raise InputError(f"run_options must be an onnxruntime.RunOptions, got {type(options).__name__}.")

    def check_termination() -> None:
        if options.terminate:
            raise AutoParallelError("The request was cancelled: its run options have terminate set.")

    check_termination()
    try:  # RunOptions has no getter for adapters, but an active one adds feeds that the trivial model rejects
        get_trivial_session().run(None, {"x": np.ones(1, bool)}, options)
    except Exception:
        check_termination()
        raise InputError("The ranks cannot use a LoRA adapter of RunOptions.\nFeed its tensors as inputs.") from None
    return check_termination
