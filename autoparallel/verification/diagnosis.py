"""Determines whether a differing output comes from a wrong partition or from a model that amplifies rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from autoparallel.verification.cases import Case
from autoparallel.verification.comparison import EXACT, NON_FINITE, Comparison
from autoparallel.verification.instrumented_copies import ReferenceModel
from autoparallel.verification.report import Report
from autoparallel.verification.segments import SegmentResults
from autoparallel.verification.sensitivity import measure_sensitivity
from autoparallel.verification.tolerance import QUANTIZATION_NOISE, ErrorBound

_MAX_AMPLIFICATION = 10
"""A partition's rounding may move an output this many times as far as the sampled perturbations do. Not tuned."""


def diagnose(
    report: Report,
    cases: Sequence[Case],
    bounds: Mapping[str, ErrorBound],
    source: ReferenceModel,
    segments: SegmentResults | None,
) -> Report:
    """Return `report` with the diagnosis. An output passes only if all segments match and rounding explains its error.

    The second condition covers what probes disable: ONNX Runtime's fusions across them, and micro-batches.
    """
    if segments:
        report = replace(report, first_difference=segments.first_difference, segment_count=len(segments.cuts) + 1)
        if segments.first_difference:
            return report
    sensitivity_by_output = measure_sensitivity(source, segments.cuts if segments else (), cases)
    segment_results = {(result.case, result.output): result for result in segments.outputs} if segments else {}

    def is_amplified(comparison: Comparison) -> bool:
        max_error = _MAX_AMPLIFICATION * sensitivity_by_output.get(comparison.output, 0)
        return comparison.mismatch != NON_FINITE and (comparison.error or 0) <= max_error

    # The few perturbations may not flip an integer output, such as a class. Float outputs show the amplification.
    differing = (result for result in report.comparisons if not result.ok and not result.mismatch)
    unstable_cases = {result.case for result in differing if is_amplified(result)}

    def is_rounding(comparison: Comparison) -> bool:
        is_flipped = comparison.tolerance == EXACT and comparison.case in unstable_cases
        is_quantization_noise = may_be_quantization_noise(comparison, bounds[comparison.output])
        return is_amplified(comparison) or is_flipped or is_quantization_noise

    def reevaluate(comparison: Comparison) -> Comparison:
        if comparison.ok:
            return comparison
        sensitivity, key = sensitivity_by_output.get(comparison.output, 0), (comparison.case, comparison.output)
        if key in segment_results and is_rounding(comparison):
            return replace(segment_results[key], sensitivity=sensitivity, end_to_end_error=comparison.error)
        return replace(comparison, sensitivity=sensitivity)

    return replace(report, comparisons=tuple(map(reevaluate, report.comparisons)))


def may_be_quantization_noise(comparison: Comparison, bound: ErrorBound) -> bool:
    """Return True if quantization may explain the error. A flipped rounding can change an integer by any amount."""
    return bound.is_quantized and (comparison.tolerance == EXACT or (comparison.error or 0) <= QUANTIZATION_NOISE)
