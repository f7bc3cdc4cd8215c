"""Runs a rank's part of a training step: the micro-batches, the gradient reduction and the update."""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from onnx import ModelProto

from autoparallel.formats.manifest import Manifest
from autoparallel.formats.training import ACCUMULATORS_KEY, LOSS, SQUARED_NORM, Phase
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.evaluation import build_evaluation_program
from autoparallel.onnx_graph.traversal import get_metadata
from autoparallel.onnx_graph.value_types import get_dtype
from autoparallel.runtime.worker.assumptions import translate_check_failures
from autoparallel.runtime.worker.io_binding import to_host
from autoparallel.runtime.worker.model_runner import LoadedProgram, ProgramLoader
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.sections import split_sections
from autoparallel.runtime.worker.stateless_random import RANDOM_COUNTER, make_random_ops_stateless
from autoparallel.sharding.roles import get_stage, get_stage_count

type Values = dict[str, Value]
_METRICS = (LOSS, SQUARED_NORM)
_COUNTERS_PER_STEP = 2**24  # more than a step has micro-batches
_EVALUATION_STEP = -1  # gives evaluations random numbers that no training step draws


@dataclass(frozen=True)
class _Section:
    program: LoadedProgram
    inputs: list[str]
    outputs: list[str]
    assumption_checks: Mapping[str, str]

    def run(self, values: Values, aliases: Mapping[str, str] | None = None) -> Values:
        """Run the section on `values`. `aliases` maps an output to the input that it overwrites."""
        feeds = {name: values[name] for name in self.inputs}
        with translate_check_failures(self.assumption_checks):
            return self.program.run_in_place(feeds, self.outputs, aliases or {})


def configure_for_training(session_factory: OrtSessionFactory) -> OrtSessionFactory:
    """Disable graph optimizations: peak memory depends on the node order, and recomputed nodes must not be merged."""
    return replace(session_factory, preserves_graph=True, reuses_buffers=False)


class TrainingRunner:
    """One rank's training program. The caller owns the weights and gradients, so no tensor is kept between calls."""

    def __init__(self, loader: ProgramLoader, manifest: Manifest, rank: int) -> None:
        main, training = loader.main, manifest.training
        assert training is not None
        evaluation = build_evaluation_program(main)  # first, while seeded Dropout nodes are still recognizable
        for program in (main, evaluation):
            make_random_ops_stateless(program.graph)
        later_stages = get_stage_count(manifest.mesh) - 1 - get_stage(manifest.mesh, rank)
        accumulators_json = get_metadata(main, ACCUMULATORS_KEY)
        self._accumulators: dict[str, str] = json.loads(accumulators_json or "{}")
        self._accumulator_specs = {
            value.name: ([dim.dim_value for dim in value.type.tensor_type.shape.dim], get_dtype(value.type))
            for value in main.graph.input
            if value.name in self._accumulators
        }
        outputs = {value.name for value in main.graph.output}
        self._update_aliases = {new: old for old, new in training.next_values.items() if new in outputs}
        self._startup_feeds, self._warmup_count = loader.startup_feeds, later_stages if training.interleaves else 0
        phase_groups = _group_phases(accumulates=accumulators_json is not None, interleaves=training.interleaves)
        *self._passes, self._update = (_load_section(loader, model) for model in split_sections(main, phase_groups))
        self._reduce = self._passes.pop() if accumulators_json is not None else None
        # Loaded on first use, since a session on a device holds its own copy of the frozen weights.
        self._load_evaluation = cache(partial(_load_section, loader.detach(), evaluation))

    def compute_gradients(
        self, weights: Values, feeds: Mapping[str, Value], step_index: int
    ) -> tuple[Values, dict[str, float]]:
        """Run all micro-batches. Return the operands of `update`, and this rank's loss and squared norm, if any."""
        batches = _unpack_micro_batches(feeds, step_index)
        sums = {name: np.zeros(*spec) for name, spec in self._accumulator_specs.items()}
        aliases = {total: accumulator for accumulator, total in self._accumulators.items()}
        frames: dict[int, Values] = {}
        final_sections = [*filter(None, [self._reduce]), self._update]
        needed = {name for section in final_sections for name in section.inputs}.union(_METRICS)
        values: Values = {}
        for batch_index, section in self._iterate_schedule(len(batches)):
            frame = frames.setdefault(batch_index, {**self._startup_feeds, **weights, **batches[batch_index]})
            frame |= section.run(frame | sums, aliases)
            sums |= {aliases[name]: frame[name] for name in section.outputs if name in aliases}
            if section is self._passes[-1]:
                values = _select_values(frames.pop(batch_index), needed)
            del frame
        if self._reduce:
            values |= self._reduce.run(values)
        for section in (*self._passes, *final_sections):
            section.program.flush()
        metrics = {name: float(to_host(values[name])) for name in _METRICS if name in values}
        return _select_values(values, set(self._update.inputs) - weights.keys()), metrics

    def evaluate(self, weights: Values, feeds: Mapping[str, Value]) -> Values:
        """Run only the forward pass on each micro-batch. Return the total `LOSS` if this rank computes it."""
        section, batches = self._load_evaluation(), _unpack_micro_batches(feeds, _EVALUATION_STEP)
        sums = {name: np.zeros(*spec) for name, spec in self._accumulator_specs.items() if name in section.inputs}
        results = [section.run({**self._startup_feeds, **weights, **sums, **batch}) for batch in batches]
        section.program.flush()
        return {name: np.array(sum(float(to_host(result[name])) for result in results)) for name in section.outputs}

    def update(self, weights: Values, operands: Values) -> None:
        """Apply the optimizer to `weights` in place. `operands` are the gradients and the hyperparameters."""
        results = self._update.run(operands | weights, self._update_aliases)
        weights.update({old: results[new] for new, old in self._update_aliases.items()})
        self._update.program.flush()

    def _iterate_schedule(self, count: int) -> Iterator[tuple[int, _Section]]:
        """Yield (micro-batch index, section) in 1F1B order, after one warmup forward pass per later stage."""
        first, *rest = self._passes
        for slot in range(count + self._warmup_count):
            if slot < count:
                yield slot, first
            if slot >= self._warmup_count:
                yield from ((slot - self._warmup_count, section) for section in rest)


def _unpack_micro_batches(values: Mapping[str, Value], step_index: int) -> list[Values]:
    """Return the feeds of a command, each with its `RANDOM_COUNTER`. They are copied, as its buffer is reused."""
    feeds = (copy.deepcopy(dict(values[str(index)])) for index in range(len(values)))
    first_counter = step_index * _COUNTERS_PER_STEP
    return [feed | {RANDOM_COUNTER: np.array(first_counter + index, np.int64)} for index, feed in enumerate(feeds)]


def _group_phases(accumulates: bool, interleaves: bool) -> list[tuple[Phase, ...]]:
    """Group the phases into few sessions, since only within one is an activation freed after its last consumer."""
    forward, backward, reduce, update = Phase
    if not accumulates:
        return [(forward, backward, reduce), (update,)]
    passes: list[tuple[Phase, ...]] = [(forward,), (backward,)] if interleaves else [(forward, backward)]
    return [*passes, (reduce,), (update,)]


def _load_section(loader: ProgramLoader, model: ModelProto) -> _Section:
    inputs, outputs = ([value.name for value in infos] for infos in (model.graph.input, model.graph.output))
    return _Section(loader.load(model), inputs, outputs, loader.assumption_checks)


def _select_values(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}
