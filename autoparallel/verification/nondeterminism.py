"""Finds the outputs that differ between runs on the same inputs: random ones, and those with uninitialized elements."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from autoparallel.verification.cases import Case, Run
from autoparallel.verification.comparison import compare
from autoparallel.verification.tolerance import DEFAULT, ErrorBound

_RANDOM_REPEATS = 7  # this many runs must agree before an output downstream of a random op counts as deterministic
_OTHER_REPEATS = 2


def mark_nondeterministic(
    cases: Sequence[Case], run: Run, bounds: Mapping[str, ErrorBound], output_names: Collection[str]
) -> list[Case]:
    """Return `cases` with the nondeterministic outputs among `output_names` recorded.

    The cases run interleaved, so that uninitialized memory has other contents each time. It may still be equal by
    chance, so an output with no random op upstream is marked in all cases or in none.
    """
    has_random_op = any(bound.may_be_random for bound in bounds.values())
    repeats = 0 if not output_names else _RANDOM_REPEATS if has_random_op else _OTHER_REPEATS
    samples: list[dict[str, list[object]]] = [{} for _ in cases]
    for _ in range(repeats):
        for case, case_samples in zip(cases, samples):
            outputs = run(case.inputs)
            for name in output_names:
                if not compare("", name, outputs[name], case.expected[name], DEFAULT).ok:
                    case_samples.setdefault(name, []).append(outputs[name])
    differing = (name for case_samples in samples for name in case_samples)
    uninitialized: dict[str, list[object]] = {name: [] for name in differing if not bounds[name].may_be_random}
    return [replace(case, nondeterministic=uninitialized | case_samples) for case, case_samples in zip(cases, samples)]
