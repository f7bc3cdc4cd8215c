"""Converts an exception in a worker to the error that the user sees."""

from collections.abc import Iterable

from autoparallel.errors import AutoParallelError, InputError, OperatorError, format_error
from autoparallel.formats.assumptions import AssumptionError
from autoparallel.runtime.protocol.messages import Failure, Response

_ERROR_TYPES = {cls.__name__: cls for cls in (AutoParallelError, InputError, AssumptionError, OperatorError)}
_KERNEL_STATUS_TYPES = ("Fail", "InvalidArgument", "RuntimeException")
"""ONNX Runtime's exception classes for a kernel's failed checks. The op library's collectives raise EngineError."""


def build_rank_error(rank: int, error: BaseException, is_step: bool = False) -> AutoParallelError:
    """Build the user's error for `error` on `rank`. `is_step` is True if the rank was running a request's feeds."""
    if isinstance(error, AssumptionError):
        return error
    is_from_ort = type(error).__module__.startswith("onnxruntime")
    has_clear_message = is_from_ort or isinstance(error, AutoParallelError)
    cause = format_error(error) if has_clear_message else f"{type(error).__name__}: {format_error(error)}"
    is_from_kernel = isinstance(error, OperatorError) or (is_from_ort and type(error).__name__ in _KERNEL_STATUS_TYPES)
    message = f"Rank {rank} failed: {cause}"
    if is_step and is_from_kernel:
        return OperatorError(message)
    return InputError(message) if isinstance(error, InputError) else AutoParallelError(message)


def decode_root_cause(responses: Iterable[Response]) -> AutoParallelError:
    """Return the error of the first `Failure` in `responses`, preferring one that no other rank has caused."""
    failures = (response for response in responses if isinstance(response, Failure))
    failure = min(failures, key=lambda failure: failure.is_secondary)
    return _ERROR_TYPES[failure.error_type](failure.message)
