"""Generates valid inputs for a model at several sizes, by trying candidates on the reference model."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.verification.comparison import compare
from autoparallel.verification.dims import (
    CaseSizes,
    DimAssignment,
    DimExpression,
    apply_fixed_dims,
    propose_assignments,
    resolve_dim,
)
from autoparallel.verification.roles import InputInfo, InputRole, analyze_input, analyze_inputs
from autoparallel.verification.tolerance import DEFAULT

type Values = Mapping[str, Any]
type Run = Callable[[Values], dict[str, Any]]  # raises InputError if the model rejects the inputs
type _Sampler = Callable[[InputInfo, tuple[int, ...], np.random.Generator], np.ndarray]

# Batches of 1 and 3 give empty or uneven shards. The first sizes all differ, which distinguishes dim assignments.
SIZES = (CaseSizes(1, 5, 3), CaseSizes(3, 1, 6), CaseSizes(3, 7, 0), CaseSizes(4, 18, 9), CaseSizes(2, 1, 0))
_SCALE_DIVISOR = 10
_MAX_ASSIGNMENTS = 400
_MAX_RESTARTS = 6
_MAX_ELEMENTS = 2**27
_MAX_LENGTH = 1024  # of a dim or trip count that the coverage search tries
_MAX_SETTING_ELEMENTS = 4


@dataclass(frozen=True)
class Case:
    """One set of inputs, with the reference outputs."""

    label: str
    inputs: Values
    expected: Values
    nondeterministic: Mapping[str, list[Any]] = field(default_factory=dict)
    """The outputs that differ between reference runs, each with its values in several runs."""


@dataclass(frozen=True)
class _Candidate:
    """The shapes and settings of a case, without its random values."""

    label: str
    shapes: tuple[tuple[int, ...], ...]
    settings: tuple[tuple[str, int], ...]  # the values of switches and trip counts


class CaseGenerator:
    """Generates cases. `rejected` has the labels of the standard cases that the reference model rejected."""

    def __init__(
        self, graph: ir.Graph, run: Run, dims: Mapping[str, int], seed: int, unpadded_mask: str | None = None
    ) -> None:
        self.seed = seed
        self._constant_inputs = {unpadded_mask: 1} if unpadded_mask else {}
        self.rejected: list[str] = []
        self._inputs, self._run, self._dims = analyze_inputs(graph), run, dims
        self._graph_inputs = {value.name: value for value in graph.inputs}  # includes inputs with a default
        self._assignment = self._find_dim_assignment(graph)

    def generate(self, all_sizes: Iterable[CaseSizes] = SIZES) -> list[Case]:
        inputs, assignment, all_sizes = self._inputs, self._assignment, self._apply_fixed_dims(all_sizes)
        candidates = {key: sizes for sizes in all_sizes for key in _build_candidates(inputs, assignment, sizes)}
        cases = []
        for candidate, sizes in candidates.items():
            try:
                cases.append(self._build_stable_case(candidate, self._generate_cache(candidate, sizes)))
            except InputError:
                self.rejected.append(candidate.label)
        return cases

    def vary_inputs(self, base: Case, settings: Mapping[str, float]) -> Case:
        """Return `base` with each input in `settings` set to that number. Float data is shifted by it instead."""
        feeds = dict(base.inputs)
        for info in (analyze_input(self._graph_inputs[name]) for name in settings):
            number, old = settings[info.name], feeds[info.name]
            if info.role == InputRole.TRIP_COUNT and number > _MAX_LENGTH:
                raise InputError(f"The trip count {number} exceeds {_MAX_LENGTH}.")
            is_data = info.dtype.kind == "f" and old.size > _MAX_SETTING_ELEMENTS
            feeds[info.name] = np.asarray(old + number if is_data else np.full(old.shape, number)).astype(info.dtype)
        changes = " ".join(f"{name}~{number:.9g}" for name, number in settings.items())
        return Case(f"{base.label}, then {changes}", feeds, self._run(feeds))

    def vary_dims(self, size: int, base: Case) -> Iterator[Case | None]:
        """Yield `base` with each dynamic dim in turn set to `size`, or None where the model rejects that."""
        static_names = [info.name for info in self._inputs if all(isinstance(dim, int) for dim in info.dims)]
        static = {name: base.inputs[name] for name in static_names}
        (default_sizes,) = self._apply_fixed_dims(SIZES[:1])
        for name, expression in self._assignment.items() if 0 < size <= _MAX_LENGTH else ():
            if name in self._dims or not expression.fields:
                continue
            assignment, sizes = self._assignment | {name: DimExpression(constant=size)}, default_sizes
            if len(expression.fields) == 1 and size > expression.constant:  # dependent dims change too
                assignment = self._assignment
                sizes = replace(default_sizes, **{expression.fields[0]: size - expression.constant})
            candidate = next(_build_candidates(self._inputs, assignment, sizes))
            try:
                case = self._run_candidate(candidate, self.seed, static, _sample_varied)
                yield replace(case, label=f"{base.label}, then {name}={size}")
            except InputError:
                yield None

    def _apply_fixed_dims(self, all_sizes: Iterable[CaseSizes]) -> list[CaseSizes]:
        return [apply_fixed_dims(self._inputs, sizes, self._dims) for sizes in all_sizes]

    def _generate_cache(self, candidate: _Candidate, sizes: CaseSizes) -> Values:
        """Return the cache that the model outputs in a prefill step. Random values would amplify rounding.

        The cache inputs are those that are empty in that step. The same number of outputs must have their shapes.
        """
        prefill_sizes = CaseSizes(sizes.batch, sizes.past, 0)
        for step in _build_candidates(self._inputs, self._assignment, prefill_sizes) if sizes.past else ():
            shapes = zip(self._inputs, step.shapes, candidate.shapes)
            cached = {info.name: (new, info.dtype) for info, old, new in shapes if 0 in old and 0 not in new}
            if not cached:
                return {}
            with suppress(InputError):
                outputs = self._run_candidate(step, self.seed + 1, {}, _sample_varied).expected.values()
                matches = [x for x in outputs if isinstance(x, np.ndarray) and (x.shape, x.dtype) in cached.values()]
                if [(x.shape, x.dtype) for x in matches] == list(cached.values()):
                    return dict(zip(cached, matches))
        return {}

    def _find_dim_assignment(self, graph: ir.Graph) -> DimAssignment:
        """Return the first dim assignment that the model accepts. It is also tried with length 1, and without a cache.

        An assignment that fails with a new error message may have corrected one dim, so the search restarts there.
        """
        inputs, guesses, all_sizes = self._inputs, _guess_static_sizes(graph), self._apply_fixed_dims(SIZES)
        errors: dict[_Candidate, InputError] = {}
        starts: list[tuple[CaseSizes, DimAssignment | None]] = [(sizes, None) for sizes in all_sizes[:3]]
        reasons: set[str] = set()
        for sizes, start in itertools.islice(starts, len(starts) + _MAX_RESTARTS):
            assignments = propose_assignments(inputs, guesses, self._dims, start)
            for assignment in itertools.islice(assignments, _MAX_ASSIGNMENTS):
                for candidate in (new for new in _build_candidates(inputs, assignment, sizes) if new not in errors):
                    try:
                        self._run_candidate(candidate, self.seed, {}, _sample_varied)
                        return assignment
                    except InputError as error:
                        errors[candidate] = error
                    reason = re.sub(r"\d+", "", str(errors[candidate]))
                    if reasons and reason not in reasons:
                        starts.append((sizes, assignment))
                    reasons.add(reason)
        first_candidate, first_error = next(iter(errors.items()))
        raise InputError(
            f"Cannot generate inputs that the model accepts. The first candidate was: {first_candidate.label}.\n"
            f"{first_error}\n"
            "Give the inputs with --input, or the sizes of dynamic dims with --dim."
        )

    def _build_stable_case(self, candidate: _Candidate, fixed_inputs: Values) -> Case:
        """Return the case for `candidate`, with smaller values if that keeps the model from amplifying rounding."""
        case = self._run_candidate(candidate, self.seed, fixed_inputs, _sample_varied)
        if not _amplifies_rounding(case, self._run):
            return case
        with suppress(InputError):
            scaled = self._run_candidate(candidate, self.seed, fixed_inputs, _sample_small)
            if not _amplifies_rounding(scaled, self._run, _SCALE_DIVISOR):
                return scaled
        return case

    def _run_candidate(self, candidate: _Candidate, seed: int, fixed_inputs: Values, sampler: _Sampler) -> Case:
        """Return a case with varied values, or with safe values if the model rejects those or returns NaN."""
        if sum(map(math.prod, candidate.shapes)) > _MAX_ELEMENTS:
            raise InputError(f"The inputs have more than {_MAX_ELEMENTS} elements.")
        settings, rng = dict(candidate.settings) | self._constant_inputs, np.random.default_rng(seed)
        accepted, errors = [], []
        for sample in (sampler, _sample_safe):
            feeds = {}
            for info, shape in zip(self._inputs, candidate.shapes):
                values = settings[info.name] if info.name in settings else sample(info, shape, rng)
                feeds[info.name] = np.full(shape, values, info.dtype)
            feeds |= fixed_inputs
            try:
                case = Case(candidate.label, feeds, self._run(feeds))
            except InputError as error:
                errors.append(error)
                continue
            if not any(map(_has_nan, case.expected.values())):
                return case
            accepted.append(case)
        if not accepted:
            raise errors[0]
        return accepted[0]


def _guess_static_sizes(graph: ir.Graph) -> set[int]:
    """Return the sizes that a dim wrongly declared as dynamic may need: static dims, per-head sizes, and doubles.

    A rotary table is half as wide as a head, and a strided convolution halves its input.
    """
    weights = [value for block in (graph, *graph.subgraphs()) for value in block.initializers.values()]
    static = {size for value in (*graph.inputs, *weights) for size in value.shape or () if isinstance(size, int)}
    heads = {node.attributes.get_int(name) or 1 for node in graph.all_nodes() for name in ("num_heads", "q_num_heads")}
    head_sizes = {size // count for size in static for count in heads if size % count == 0}
    return static | head_sizes | {2 * size for size in static}


def _build_candidates(inputs: list[InputInfo], assignment: DimAssignment, sizes: CaseSizes) -> Iterator[_Candidate]:
    """Yield one candidate with all switches on, one with all off, and one with only each switch on."""
    shapes = tuple(tuple(resolve_dim(dim, assignment, sizes) for dim in info.dims) for info in inputs)
    named = {dim: n for info, shape in zip(inputs, shapes) for dim, n in zip(info.dims, shape) if dim in assignment}
    trip_counts = {info.name: sizes.past for info in inputs if info.role == InputRole.TRIP_COUNT}
    switches = [info.name for info in inputs if info.role == InputRole.SWITCH]
    for enabled in [switches, [], *([name] for name in switches)]:
        settings = trip_counts | {name: name in enabled for name in switches}
        label = " ".join(f"{name}={value}" for name, value in [*named.items(), *settings.items()])
        yield _Candidate(label or "the declared shapes", shapes, tuple(settings.items()))


def _amplifies_rounding(case: Case, run: Run, ulps: int = 1) -> bool:
    """Return True if changing the inputs by `ulps` units in the last place uses over a tenth of the tolerance."""
    if not any(isinstance(x, np.ndarray) and x.dtype == np.float32 and x.size for x in case.inputs.values()):
        return False
    inputs = case.inputs
    for _ in range(ulps):
        inputs = {name: perturb_last_bit(x) for name, x in inputs.items()}
    outputs = run(inputs)
    errors = (compare("", name, x, case.expected[name], DEFAULT).error for name, x in outputs.items())
    return any(error and error > DEFAULT.value / 10 for error in errors)


def perturb_last_bit(x: Any) -> Any:
    """Return `x` moved one unit in the last place toward zero. Zeros are unchanged, because they may disable noise."""
    is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
    return np.where(x == 0, x, np.nextafter(x, x.dtype.type(0))) if is_float else x


def _sample_varied(info: InputInfo, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return values that differ between rows, which detects a rank that reads another rank's rows."""
    if info.role == InputRole.MASK:
        # Fused attention requires right padding, and reads the total length from a row without padding.
        lengths = rng.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
        lengths.flat[:1] = shape[-1]
        return np.arange(shape[-1]) < lengths
    if info.role == InputRole.INDEX:
        return rng.integers(min(info.table_rows or 2, np.iinfo(info.dtype).max), size=shape)
    if info.role == InputRole.NUMBER:
        return rng.integers(1, 6, shape)
    if info.dtype.kind in "iu":
        return rng.integers(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max, shape, endpoint=True)
    is_static = all(isinstance(dim, int) for dim in info.dims)
    is_setting = is_static and len(shape) <= 1 and math.prod(shape) <= _MAX_SETTING_ELEMENTS  # such as a temperature
    return rng.uniform(0.5, 1.5, shape) if is_setting else rng.standard_normal(shape)


def _sample_small(info: InputInfo, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    is_float_data = info.role == InputRole.DATA and info.dtype.kind == "f" and len(shape) > 1
    values = _sample_varied(info, shape, rng)
    return values / _SCALE_DIVISOR if is_float_data else values


def _sample_safe(info: InputInfo, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return values that nearly any model accepts."""
    if info.role == InputRole.DATA and info.dtype.kind not in "iu":
        return rng.uniform(0.1, 0.9, shape)
    return rng.integers(min(info.table_rows or 1, 2), size=shape) if info.role == InputRole.INDEX else np.ones(shape)


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())
