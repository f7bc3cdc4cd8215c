"""The manifest's record of a memory limit, and of the predicted peak as a function of the input dims."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from autoparallel.formats.batching import Batching
from autoparallel.sharding import Size, parse_size
from autoparallel.sharding.sizes import evaluate, get_symbols

type ByteFormula = dict[str, float]
"""A number of bytes, as a sum of terms: maps the text of a size expression to its coefficient."""


@dataclass(frozen=True)
class StageMemory:
    """The memory of the rank that needs the most in one pipeline stage."""

    limit_bytes: float
    planned_bytes: float  # the highest peak of a request at the planned sizes
    resident_bytes: float  # independent of the input dims: mainly the weights
    inputs_and_outputs: ByteFormula
    activations: tuple[ByteFormula, ...]  # one for each point of the program that may be the peak
    update_activations: tuple[ByteFormula, ...] = ()  # the same, after the last micro-batch of a training step


@dataclass(frozen=True)
class MemoryProfile:
    """The memory formulas of all stages. It is recorded only for a plan with a memory limit."""

    stages: tuple[StageMemory, ...]
    derived_sizes: dict[str, str]  # for each symbol that no input has, its estimate from the preceding symbols
    batching: Batching | None = None  # how the ranks of an inference pipeline split a step into micro-batches
    may_add_micro_batches: bool = False  # whether a training step gives the same gradient for any micro-batch count

    def predict_inference_peaks(self, sizes: Mapping[str, int]) -> list[float]:
        """Return the peak bytes of each stage, for the global `sizes` of the input symbols."""
        terms = self._evaluate_terms(sizes)
        micro_batch_count = self.batching.count_micro_batches(sizes) if self.batching else 1
        return [
            stage.resident_bytes
            + _compute_max(terms, stage.inputs_and_outputs)
            + _compute_max(terms, *stage.activations) / micro_batch_count
            for stage in self.stages
        ]

    def predict_training_peaks(self, sizes: Mapping[str, int], micro_batch_count: int) -> list[float]:
        """Return the peak bytes of each stage, for `micro_batch_count` micro-batches that each have `sizes`."""
        terms = self._evaluate_terms(sizes)
        peaks = []
        for stage, in_flight_count in zip(self.stages, count_in_flight(len(self.stages), micro_batch_count)):
            io_bytes = _compute_max(terms, stage.inputs_and_outputs) * micro_batch_count
            activation_bytes = _compute_max(terms, *stage.activations) * in_flight_count
            update_bytes = _compute_max(terms, *stage.update_activations)
            peaks.append(stage.resident_bytes + io_bytes + max(activation_bytes, update_bytes))
        return peaks

    def predict_io_bytes(self, sizes: Mapping[str, int]) -> list[float]:
        """Return the bytes of each stage's inputs and outputs, for the global `sizes` of the input symbols."""
        terms = self._evaluate_terms(sizes)
        return [_compute_max(terms, stage.inputs_and_outputs) for stage in self.stages]

    @property
    def input_symbols(self) -> set[str]:
        """The symbols that a prediction needs. Raises InputError if an expression cannot be parsed."""
        required, derived = set(self.batching.symbols if self.batching else ()), set[str]()
        for name, size in self._derived_expressions.items():
            required |= get_symbols(size) - derived
            derived.add(name)
        return required.union(*(get_symbols(size) - derived for size in self._term_expressions.values()))

    def _evaluate_terms(self, sizes: Mapping[str, int]) -> dict[str, int]:
        values = dict(sizes)
        for name, size in self._derived_expressions.items():
            values[name] = max(evaluate(size, values), 0)
        return {text: max(evaluate(size, values), 0) for text, size in self._term_expressions.items()}

    @cached_property
    def _derived_expressions(self) -> dict[str, Size]:
        return {name: parse_size(text) for name, text in self.derived_sizes.items()}

    @cached_property
    def _term_expressions(self) -> dict[str, Size]:
        texts = set[str]()
        for stage in self.stages:
            texts.update(stage.inputs_and_outputs, *stage.activations, *stage.update_activations)
        return {text: parse_size(text) for text in texts}


def count_in_flight(stage_count: int, micro_batch_count: int) -> Iterator[int]:
    """Yield, for each stage of a training step, how many micro-batches it begins before it ends the first."""
    return (min(micro_batch_count, remaining) for remaining in range(stage_count, 0, -1))


def _compute_max(terms: Mapping[str, int], *formulas: ByteFormula) -> float:
    return max((sum(terms[text] * factor for text, factor in formula.items()) for formula in formulas), default=0)
