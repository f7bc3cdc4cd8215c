"""Compares one output with its expected value."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from autoparallel.verification.tolerance import Tolerance

EXACT = Tolerance(0.0, "only floating-point values may differ")
NON_FINITE = "NaN or infinite values that do not match"
_NO_NUMBER = "no finite number"
MIN_OUTLIER, OUTLIER_GAP = 100, 100
"""Values this large, and this many times all others, do not set the scale. A masked logit is -100 or lower."""


@dataclass(frozen=True)
class Comparison:
    """The comparison of one output in one case."""

    case: str
    output: str
    error: float | None  # the largest difference over the output's scale; None for a random output
    tolerance: Tolerance
    mismatch: str = ""  # a difference that no tolerance covers; `error` is then infinite
    sensitivity: float = 0.0  # for a differing output: how far last-bit changes move the reference
    unchecked_reason: str = ""  # why a match proves nothing: the output is "empty", or has "no finite number"
    end_to_end_error: float | None = None  # the end-to-end error, if `error` is that of the worst segment
    may_be_rounding: bool = False  # quantization may explain the error, and there was no model to compare in segments

    @property
    def ok(self) -> bool:
        return self.error is None or self.error <= self.tolerance.value


def compare(case: str, output: str, actual: Any, expected: Any, tolerance: Tolerance) -> Comparison:
    """Compare two ONNX Runtime results: tensors, sequences, maps or empty optionals."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if expected.dtype == np.dtype((np.void, actual.itemsize)):  # an .npz file stores types such as bfloat16 as void
            expected = expected.view(actual.dtype)
        expected = to_native_byte_order(expected)
        tolerance = EXACT if _is_exact(expected) else tolerance
    try:
        error = _compute_error(actual, expected)
    except _MismatchError as mismatch:
        return Comparison(case, output, math.inf, tolerance, str(mismatch))
    return Comparison(case, output, error, tolerance, unchecked_reason=_get_unchecked_reason(expected))


def compare_random(case: str, output: str, actual: Any, samples: list[Any], tolerance: Tolerance) -> Comparison:
    """Compare only the type of a random tensor, and the dims on which all `samples` agree."""
    if all(isinstance(sample, np.ndarray) for sample in samples):
        actual, sizes = np.asarray(actual), [set(dim) for dim in zip(*(sample.shape for sample in samples))]
        has_valid_shape = all(len(dim) > 1 or size in dim for size, dim in zip(actual.shape, sizes))
        if not has_valid_shape or any((sample.dtype, sample.ndim) != (actual.dtype, actual.ndim) for sample in samples):
            mismatch = f"{_describe_type(actual)}, expected {_describe_type(samples[0])}"
            return Comparison(case, output, math.inf, tolerance, mismatch)
    return Comparison(case, output, None, tolerance)


def to_native_byte_order(value: Any) -> Any:
    """Return `value` in native byte order. ONNX Runtime would misread a big-endian array."""
    if isinstance(value, list):
        return list(map(to_native_byte_order, value))
    return value.astype(value.dtype.newbyteorder("="), copy=False) if isinstance(value, np.ndarray) else value


def is_unchecked(value: Any) -> bool:
    """Return True if `value` is empty or has no finite number, so that a match proves nothing."""
    return bool(_get_unchecked_reason(value))


def is_all_zeros(value: Any) -> bool:
    """Return True for a float tensor of zeros, which hides errors before an op such as Relu."""
    return isinstance(value, np.ndarray) and not _is_exact(value) and not np.any(value[np.isfinite(value)])


def has_no_finite_number(value: Any) -> bool:
    return _get_unchecked_reason(value) == _NO_NUMBER


def _get_unchecked_reason(value: Any) -> str:
    if isinstance(value, list | dict):
        reasons = set(map(_get_unchecked_reason, value.values() if isinstance(value, dict) else value))
        return "" if "" in reasons else max(reasons, default="empty")
    if value is None or not np.size(value):
        return "empty"
    array = np.asarray(value)
    return "" if _is_exact(array) or np.isfinite(array).any() else _NO_NUMBER


class _MismatchError(Exception):
    """A difference that has no magnitude, such as in shape or type."""


def _is_exact(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuOSU"


def _describe_type(value: Any) -> str:
    if value is None:
        return "no value"
    if isinstance(value, list | dict):
        return f"{'a sequence' if isinstance(value, list) else 'a map'} of {len(value)}"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OSU' else array.dtype}{list(array.shape)}"


def _compute_error(actual: Any, expected: Any) -> float:
    if _describe_type(actual) != _describe_type(expected):
        raise _MismatchError(f"{_describe_type(actual)}, expected {_describe_type(expected)}")
    if expected is None:
        return 0.0
    if isinstance(expected, dict):
        return _compute_error([actual.get(key) for key in expected], list(expected.values()))
    if isinstance(expected, list):
        return max(map(_compute_error, actual, expected), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if _is_exact(expected):
        if wrong_count := np.count_nonzero(actual != expected):
            raise _MismatchError(f"{wrong_count} of {expected.size} values wrong")
        return 0.0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        raise _MismatchError(NON_FINITE)
    magnitudes = np.abs(expected[finite])
    scales = np.maximum(magnitudes, _compute_scale(magnitudes))
    return float((np.abs(actual[finite] - expected[finite]) / scales).max(initial=0.0))


def _compute_scale(magnitudes: np.ndarray) -> float:
    """Return the largest magnitude that is not an outlier, or 1 if that is 0. An outlier is its own scale."""
    large = np.unique(magnitudes[magnitudes >= MIN_OUTLIER])
    scale = float(magnitudes[magnitudes < MIN_OUTLIER].max(initial=0.0))
    is_mask = len(large) == 1 and not magnitudes.all()
    if not scale and (is_mask or not len(large)):
        return 1.0
    levels = np.concatenate([[scale], large]) if scale else large
    gaps = np.flatnonzero(levels[1:] / OUTLIER_GAP >= levels[:-1])
    return float(levels[gaps[0] if len(gaps) else -1])
