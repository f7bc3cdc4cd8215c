"""The result of `verify`, and its verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autoparallel.errors import escape_control_characters
from autoparallel.verification.comparison import Comparison

_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class Report:
    """The result of `verify`. `print(report)` shows the worst case of each output."""

    comparisons: tuple[Comparison, ...]
    skipped: tuple[str, ...] = ()  # cases that the unsplit model rejects
    unsupported: tuple[str, ...] = ()  # cases that violate an assumption of the plan
    reached: tuple[str, ...] = ()  # the bodies of If, Loop and Scan that some case ran with a finite result
    unreached: tuple[str, ...] = ()
    idle_axes: tuple[str, ...] = ()  # mesh axes along which some rank had an empty shard of a dynamic dim in every case
    wrong_weights: tuple[str, ...] = ()
    first_difference: str = ""  # the first op that differs when it is fed the unsplit model's values
    segment_count: int = 0  # the number of segments that the model was compared in
    has_generated_inputs: bool = False
    has_only_zeros: bool = False  # in every output of every case
    probe_failures: tuple[str, ...] = ()  # why body visits could not be counted, or segments compared

    @property
    def verdict(self) -> str:
        """One of "ok", "failed" and "inconclusive"."""
        if self.wrong_weights or any(not result.ok and not result.may_be_rounding for result in self.comparisons):
            return "failed"
        return "inconclusive" if next(self._find_inconclusive_reasons(), None) else "ok"

    @property
    def ok(self) -> bool:
        """Whether nothing differs, and everything that should be checked was checked."""
        return self.verdict == "ok"

    @property
    def errors(self) -> dict[str, float]:
        """The worst error of each output, relative to its scale. Random outputs have none."""
        return {worst.output: worst.error for worst in self._find_worst() if worst.error is not None}

    @property
    def cases(self) -> tuple[str, ...]:
        """The labels of the compared cases."""
        return tuple(dict.fromkeys(comparison.case for comparison in self.comparisons))

    def _group_by_output(self) -> dict[str, list[Comparison]]:
        groups: dict[str, list[Comparison]] = {}
        for comparison in self.comparisons:
            groups.setdefault(comparison.output, []).append(comparison)
        return groups

    def _find_worst(self) -> list[Comparison]:
        def get_severity(comparison: Comparison) -> tuple[bool, bool, float]:
            error = -1 if comparison.error is None else comparison.error
            return not comparison.ok, not comparison.unchecked_reason, error

        return [max(group, key=get_severity) for group in self._group_by_output().values()]

    def _find_inconclusive_reasons(self) -> Iterator[str]:
        """Yield the reasons why a report without differences is still not OK."""
        if not self.comparisons:
            yield "no case could be run. Give inputs that the ranks take, with --input"
        elif not self.errors:
            yield "every output is random. Give inputs that switch the noise off, with --input"
        elif all(comparison.unchecked_reason or comparison.error is None for comparison in self.comparisons):
            yield "no output has a number in it. Give other inputs, with --input"
        for name, group in self._group_by_output().items():
            is_always_empty = all(comparison.unchecked_reason == "empty" for comparison in group)
            is_unchecked = all(comparison.unchecked_reason for comparison in group)
            if is_unchecked and (self.has_generated_inputs or not is_always_empty):
                yield f"no case gives '{name}' a number to compare. Give inputs that do, with --input"
        if self.has_generated_inputs and self.has_only_zeros:
            yield "the outputs are all zeros in every case. Give other inputs, with --input"
        if self.has_generated_inputs and self.unreached:
            yield f"no case reaches {self.unreached[0]}. Give inputs that do, with --input"
        if any(comparison.may_be_rounding for comparison in self.comparisons):
            yield (
                "quantized activations can amplify rounding this far, and so can a wrong split. "
                "Give the model, to compare it in segments, or else --tolerance"
            )

    def __str__(self) -> str:
        worst = self._find_worst()
        width = max(len(name) for name in ["output", *(comparison.output for comparison in worst)])
        numbers = {case: number for number, case in enumerate(self.cases, 1)}
        lines = [f"case {number}: {case}" for case, number in numbers.items()]
        lines += [f"skipped, as the unsplit model rejects it: {case}" for case in self.skipped]
        lines += [f"skipped, as it breaks an assumption of the plan: {case}" for case in self.unsupported]
        lines += [f"reached: {_format_names(self.reached)}"] if self.reached else []
        lines += [f"not reached: {block}" for block in self.unreached]
        lines += [f"some ranks along {axis} had no work: a dim that it splits was too short" for axis in self.idle_axes]
        lines += ["", f"{'output':<{width}}  {'error':>7}  tolerance"]
        for comparison in worst:
            error = "-" if comparison.error is None else f"{comparison.error:.1e}"
            verdict = _format_verdict(comparison, numbers[comparison.case])
            lines.append(f"{comparison.output:<{width}}  {error:>7}  {comparison.tolerance.value:>9g}  {verdict}")
        lines += ["", "An error is the largest difference over the output's scale, in its worst case."]
        for tolerance in dict.fromkeys(comparison.tolerance for comparison in worst):
            lines.append(f"Tolerance {tolerance.value:g}: {tolerance.reason}.")
        lines += [*self._format_findings(worst), self._format_conclusion(worst)]
        return escape_control_characters("\n".join(lines))

    def _format_findings(self, worst: Sequence[Comparison]) -> Iterator[str]:
        if amplified := [result.end_to_end_error for result in self.comparisons if result.end_to_end_error is not None]:
            yield (
                f"The model amplifies rounding: end to end, outputs differ by up to {max(amplified):.1e}. So it was "
                f"compared in {self.segment_count} segments, each fed the unsplit model's values. "
                "The errors above are those of the worst segment."
            )
        for comparison in (result for result in worst if not result.ok and result.sensitivity > result.tolerance.value):
            yield (
                f"The unsplit model's {comparison.output} itself moves by {comparison.sensitivity:.1e} "
                "when its values change in their last bit."
            )
        yield from self.probe_failures
        if self.wrong_weights:
            yield f"Weights that are not the model's: {_format_names(self.wrong_weights)}."
        if self.first_difference:
            yield f"The first op that differs is {self.first_difference}."

    def _format_conclusion(self, worst: Sequence[Comparison]) -> str:
        if self.verdict == "failed":
            count = sum(not comparison.ok for comparison in worst)
            return f"FAILED: outputs that differ: {count} of {len(worst)}." if count else "FAILED: weights differ."
        if self.verdict == "inconclusive":
            return f"NOT VERIFIED, inconclusive: {next(self._find_inconclusive_reasons())}."
        random_count = len({comparison.output for comparison in self.comparisons if comparison.error is None})
        if random_count:
            return f"OK, but random outputs were not compared: {random_count} of {len(worst)}."
        return "OK: all match."


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _format_verdict(comparison: Comparison, case: int) -> str:
    if comparison.error is None:
        return "random: values not compared, as they differ between two unsplit runs"
    if not comparison.ok:
        return f"DIFFERS in case {case}" + (f": {comparison.mismatch}" if comparison.mismatch else "")
    if comparison.unchecked_reason:
        return f"unchecked: {comparison.unchecked_reason}"
    return "ok" if comparison.end_to_end_error is None else "ok, in segments"
