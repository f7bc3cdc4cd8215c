"""Measures which subgraphs, outputs and ranks the cases cover, and searches for inputs that cover the rest."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_io import ModelIO
from autoparallel.ir import Block, Program
from autoparallel.ir.block import is_control_flow, is_if
from autoparallel.ir.control_flow import has_condition
from autoparallel.sharding.sizes import evaluate, get_symbols
from autoparallel.verification.cases import Case, CaseGenerator, Run, Values
from autoparallel.verification.comparison import has_no_finite_number, is_all_zeros, is_unchecked
from autoparallel.verification.instrumented_copies import ReferenceModel
from autoparallel.verification.placements import PlannedValue
from autoparallel.verification.probes import ProbeInserter
from autoparallel.verification.upstream import UpstreamFinder

# These limits were not tuned.
MAX_TRIALS = 150  # per goal
MAX_CONSTANTS = 6  # of the constants upstream of a condition, the nearest ones are tried
MAX_SETTING = 10**6

_VISITS = f"{DOMAIN}/visits"
_DEFAULT_SETTINGS = (0, 1, -1, 10, -10, 1000, -1000)

type Goal = Block | ir.Value
"""A subgraph to reach, or an output to give non-zero finite values."""


class Coverage:
    """Tracks which of `bodies`, the reachable subgraphs of If, Loop and Scan, the cases run.

    If the visits cannot be counted, `failure` has the reason, and the bodies count as not reached.
    """

    def __init__(self, source: ReferenceModel) -> None:
        self._source, self._program, self._upstream = source, source.program, UpstreamFinder(source.program)
        self.bodies = [block for block in self._program.blocks[1:] if _may_run(block, self._program)]
        self._visits: dict[str, set[Block]] = {}
        self.failure = ""

    def find_reached(self, cases: Sequence[Case]) -> set[Block]:
        """Return the bodies that run in one of `cases` and affect an output that has a finite number."""
        return {body for case in cases for body in self._get_visited(case) - self._find_hidden_by_nan(case)}

    def _get_visited(self, case: Case) -> set[Block]:
        if self.bodies and not self.failure and case.label not in self._visits:
            try:
                counts = self._visit_counter(case.inputs)[_VISITS]
                self._visits[case.label] = {body for body, count in zip(self.bodies, counts) if count}
            except InputError as error:
                self.failure = str(error).splitlines()[0]
        return self._visits.get(case.label, set())

    @cached_property
    def _visit_counter(self) -> Run:
        copy, _ = self._source.copy()
        block_copies = dict(zip(self._program.blocks, copy.blocks))
        inserter = ProbeInserter(copy.model)
        inserter.add_visit_counter([block_copies[body] for body in self.bodies], _VISITS)
        inserter.finish()
        return self._source.start(copy)

    def _find_hidden_by_nan(self, case: Case) -> set[Block]:
        outputs = self._program.main_block.outputs
        nan_outputs = {value for value in outputs if has_no_finite_number(case.expected[value.name or ""])}
        if not nan_outputs:
            return set()
        return self._find_upstream_bodies(nan_outputs) - self._find_upstream_bodies(set(outputs) - nan_outputs)

    def _find_upstream_bodies(self, outputs: Iterable[ir.Value]) -> set[Block]:
        graphs = {value.graph for value in self._upstream.find(outputs)}
        return {body for body in self.bodies if body.graph in graphs}

    def extend_cases(self, cases: Sequence[Case], generator: CaseGenerator) -> list[Case]:
        """Return `cases` plus one for each uncovered body and output, if found. Outer bodies are tried first."""
        extended = list(cases)
        goals: list[Goal] = [*self.bodies, *self._program.main_block.outputs]
        for goal in goals:
            if isinstance(goal, Block) and self.failure:
                continue
            if not self._is_met(goal, extended):
                trials = itertools.islice(self._generate_trials(goal, extended, generator), MAX_TRIALS)
                extended += itertools.islice((case for case in trials if case and self._is_met(goal, [case])), 1)
        return extended

    def _is_met(self, goal: Goal, cases: Sequence[Case]) -> bool:
        if isinstance(goal, Block):
            return goal in self.find_reached(cases)
        results = (case.expected[goal.name or ""] for case in cases)
        return not all(is_unchecked(result) or is_all_zeros(result) for result in results)

    def _generate_trials(self, goal: Goal, cases: Sequence[Case], generator: CaseGenerator) -> Iterator[Case | None]:
        """Yield variations of a case that reaches the parent of `goal`: one input or size at a time, then several."""
        parent = goal.parent if isinstance(goal, Block) else None
        bases = [case for case in cases if parent is None or parent.owner is None or parent in self._get_visited(case)]
        if not bases:
            return
        base = max(bases, key=lambda case: (goal in self._get_visited(case), sum(map(np.size, case.inputs.values()))))
        upstream = self._upstream.find(self._get_deciding_values(goal, base))
        names = [str(value.name) for value in upstream if value in self._program.main_block.inputs]
        defaults = {name: value for name, value in self._source.defaults.items() if name in names}
        base = replace(base, inputs={**defaults, **base.inputs})
        names = [name for name in names if name in base.inputs]
        numbers, rng = self._propose_settings(upstream), np.random.default_rng(generator.seed)
        for number in numbers:
            yield from (_try_settings(generator, base, {name: number}) for name in names)
            if isinstance(number, int):
                yield from generator.vary_dims(number, base)
        while len(names) > 1:
            yield _try_settings(generator, base, {name: numbers[rng.integers(len(numbers))] for name in names})

    def _get_deciding_values(self, goal: Goal, base: Case) -> Sequence[ir.Value | None]:
        """Return the values that determine whether `goal` is met: a visited body's outputs, or else its conditions."""
        if not isinstance(goal, Block):
            return [goal]
        return goal.outputs if goal in self._get_visited(base) else _get_control_inputs(goal)

    def _propose_settings(self, values: Sequence[ir.Value]) -> list[float]:
        """Return the constants among `values`, each with its neighbors, and then the default settings."""
        infos = (self._program.facts.infos[value] for value in values if value.const_value is not None)
        elements = (element for info in infos for element in info.contents or info.floats or ())
        constants = dict.fromkeys(x for x in elements if isinstance(x, int | float) and abs(x) <= MAX_SETTING)
        neighbors = (constant + step for constant in list(constants)[:MAX_CONSTANTS] for step in (0, 1, -1))
        return list(dict.fromkeys((*neighbors, *_DEFAULT_SETTINGS)))


def _try_settings(generator: CaseGenerator, base: Case, settings: Mapping[str, float]) -> Case | None:
    with suppress(InputError):
        return generator.vary_inputs(base, settings)
    return None


def _get_control_inputs(body: Block) -> Sequence[ir.Value | None]:
    """Return the inputs of the owner of `body` that determine whether it runs."""
    assert body.owner is not None
    return body.owner.inputs[:2] if has_condition(body.owner) else body.owner.inputs[:1]


def _may_run(block: Block, program: Program) -> bool:
    """Return False if constants make `block` unreachable, or it is inside an op other than If, Loop and Scan."""
    for body in block.scope_chain:
        if body.owner is None:
            break
        if not is_control_flow(body.owner):
            return False
        contents = [program.facts.infos[value].contents for value in _get_control_inputs(body) if value]
        ruled_out_by = (1,) if body.name == "else_branch" else (0,)
        if (is_if(body.owner) or has_condition(body.owner)) and ruled_out_by in contents:
            return False
    return True


def find_idle_axes(
    manifest: Manifest, planned_values: Sequence[PlannedValue], all_inputs: Sequence[Values]
) -> dict[str, int]:
    """Return the rank count of each group of mesh axes that shards a dynamic dim shorter than it in `all_inputs`."""
    model_io, mesh = ModelIO(manifest), manifest.mesh
    all_sizes: list[Mapping[str, Any]] = []
    for inputs in all_inputs:
        with suppress(InputError):  # running the case reports the error
            all_sizes.append(model_io.split(inputs, None).io_plan.sizes)
    factors = {factor for planned in planned_values for dim in planned.layout.dims for factor in dim if factor.axes}
    idle = {}
    for size, axes in sorted(factors, key=str):
        symbols = get_symbols(size)
        lengths = [evaluate(size, sizes) for sizes in all_sizes if symbols and symbols <= sizes.keys()]
        if max(lengths, default=math.inf) < mesh.get_group_size(axes):
            idle["+".join(axes)] = mesh.get_group_size(axes)
    return idle
