"""Compares the ranks with the reference model in segments, each of which receives the reference's values.

Segments end at *cuts*: values that a probe records in both, and replaces in the ranks. No error propagates between
segments, so a tight tolerance holds even if the model amplifies rounding. A segment that differs is subdivided,
until all segments match or the first that differs is a single op.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.manifest import IOSpec, Manifest
from autoparallel.formats.model_io import ModelIO
from autoparallel.ir.block import describe_node
from autoparallel.rules.traits import Primitive, get_traits
from autoparallel.runtime import Session
from autoparallel.sharding import Array, get_identity_element
from autoparallel.sharding.roles import get_stage
from autoparallel.verification.cases import Case, Run, Values
from autoparallel.verification.comparison import Comparison, compare
from autoparallel.verification.instrumented_copies import DirectoryCopy, ReferenceModel
from autoparallel.verification.placements import PlannedValue, RankValues
from autoparallel.verification.probes import ProbeInserter, can_probe
from autoparallel.verification.tolerance import Tolerance
from autoparallel.verification.upstream import UpstreamFinder

CUTS_PER_ROUND = 128
"""The cuts added per round. All cut values are in memory at once, and each round reloads the model. Not tuned."""
_T = ir.DataType
_CUT_TYPES = (_T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.INT8, _T.UINT8, _T.INT32)
_COMBINE: Mapping[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


@dataclass(frozen=True)
class SegmentResults:
    cuts: Sequence[ir.Value]
    outputs: Sequence[Comparison]  # each with the worst error of any segment in its case
    first_difference: str  # empty if all segments match


class SegmentChecker:
    def __init__(
        self,
        source: ReferenceModel,
        ranks: DirectoryCopy,
        manifest: Manifest,
        planned_values: Sequence[PlannedValue],
        start_ranks: Callable[[Path], Session],
        output_tolerances: Mapping[str, Tolerance],
    ) -> None:
        self._source, self._ranks, self._manifest, self._start_ranks = source, ranks, manifest, start_ranks
        self._program, self._upstream = source.program, UpstreamFinder(source.program)
        self._names = {value.name for value in source.program.values()}
        facts = source.program.facts
        nonzero_ops = (op for op in facts.ops.values() if get_traits(op).primitive is Primitive.NONZERO)
        nonzero_results = (info for op in nonzero_ops for info in op.outputs if info)
        self._routed_sizes = {size for info in nonzero_results for size in (info.shape or ())[1:]}
        rank_values = [RankValues(program, self._names) for program in ranks.read_programs()]
        all_producers = {planned: self._find_producer_ranks(planned, rank_values) for planned in planned_values}
        self._producer_ranks = {planned: producers for planned, producers in all_producers.items() if producers}
        self._candidates = {planned.value: planned for planned in self._producer_ranks}
        self._order = {planned.value: index for index, planned in enumerate(planned_values)}
        self._tolerances = self._assign_tolerances(output_tolerances)

    def run(self, cases: Sequence[Case]) -> SegmentResults:
        cuts = {value for value in self._candidates if any(map(_is_quantizing_use, value.uses()))}
        cuts = cuts or set(_sample_evenly(list(self._candidates), CUTS_PER_ROUND))
        while True:
            ordered = [self._candidates[value] for value in sorted(cuts, key=self._order.__getitem__)]
            compared = self._compare(ordered, cases)
            differing = {value: item for value, item in compared if not item.ok}
            ends = sorted(differing, key=lambda value: self._order.get(value, math.inf))
            in_first_segment = self._find_inner_candidates(ends[:1], cuts)
            if not in_first_segment:
                first = _describe_difference(ends[0], differing[ends[0]]) if ends else ""
                return SegmentResults([item.value for item in ordered], self._summarize_outputs(compared), first)
            inner = self._find_inner_candidates(ends, cuts)
            cuts.update(*(_sample_evenly(values, CUTS_PER_ROUND // 2) for values in (in_first_segment, inner)))

    def _assign_tolerances(self, by_output: Mapping[str, Tolerance]) -> dict[ir.Value, Tolerance]:
        """Give each value the tightest tolerance of its outputs, so a float16 output does not loosen float32 checks."""
        tolerances = dict.fromkeys(self._program.values(), max(by_output.values()))
        for tolerance in sorted(set(by_output.values()), reverse=True):
            outputs = (value for value in self._program.main_block.outputs if by_output[value.name or ""] == tolerance)
            tolerances |= dict.fromkeys(self._upstream.find(outputs), tolerance)
        return tolerances

    def _find_producer_ranks(self, planned: PlannedValue, ranks: Sequence[RankValues]) -> list[int]:
        """Return the ranks that compute `planned`, or an empty list if it cannot be a cut."""
        mesh, op = self._manifest.mesh, planned.op
        input_symbols = {str(size) for spec in self._manifest.inputs for size in spec.shape or ()}
        has_cut_type = self._program.facts.infos[planned.value].dtype in _CUT_TYPES
        is_probeable = has_cut_type and can_probe(planned.block) and planned.can_bind(input_symbols)
        if op.fixed or planned.may_have_routed_rows(self._routed_sizes) or not is_probeable:
            return []
        producers = []
        for rank, values in enumerate(ranks):
            local, block = values.find(planned.key) or (None, None)
            producer = local.producer() if local else None
            if producer and block and can_probe(block) and (producer.domain, producer.op_type) != (DOMAIN, "Recv"):
                producers.append(rank)
        stages = {get_stage(mesh, rank) for rank in producers}
        return producers if producers == [rank for rank in range(mesh.size) if get_stage(mesh, rank) in stages] else []

    def _find_inner_candidates(self, ends: Sequence[ir.Value], cuts: set[ir.Value]) -> list[ir.Value]:
        """Return the candidates for cuts inside the segments that end at `ends`."""
        inner = (value for value in self._upstream.find(ends, cuts) if value in self._candidates and value not in cuts)
        return sorted(inner, key=self._order.__getitem__)

    def _summarize_outputs(self, compared: Sequence[tuple[ir.Value, Comparison]]) -> list[Comparison]:
        def get_worst_error(output: Comparison) -> float:
            peers = (result for _, result in compared if result.case == output.case)
            return max(result.error or 0 for result in peers if result.tolerance.value <= output.tolerance.value)

        model_outputs = set(self._program.main_block.outputs)
        outputs = {(result.case, result.output): result for value, result in compared if value in model_outputs}
        return [replace(result, error=get_worst_error(result)) for result in outputs.values()]

    def _compare(self, cuts: Sequence[PlannedValue], cases: Sequence[Case]) -> list[tuple[ir.Value, Comparison]]:
        """Return the comparison of each cut and then each output, for each case."""
        run_reference = self._start_probed_reference(cuts)
        self._write_probed_ranks(cuts)
        with self._start_ranks(self._ranks.path) as session:
            return [pair for case in cases for pair in self._compare_case(cuts, case, run_reference, session)]

    def _compare_case(
        self, cuts: Sequence[PlannedValue], case: Case, run_reference: Run, session: Session
    ) -> Iterator[tuple[ir.Value, Comparison]]:
        empty = {_get_input_name(index): np.zeros(0, self._get_dtype(cut).numpy()) for index, cut in enumerate(cuts)}
        reference = run_reference({**case.inputs, **empty})
        recorded = {_get_input_name(index): reference[_get_trace_name(index)] for index in range(len(cuts))}
        replayed = run_reference({**case.inputs, **recorded})
        sizes = ModelIO(self._manifest).split(case.inputs, None).io_plan.sizes
        shards = [self._shard_trace(cut, _split_trace(cut, reference, index), sizes) for index, cut in enumerate(cuts)]
        feeds = dict(case.inputs)
        for index, cut in enumerate(cuts):
            for rank, trace in shards[index].items():
                feeds[_get_input_name(index, rank)] = _get_rank_input(cut, trace, rank)
        names = [output.name for output in session.get_outputs()]
        results = dict(zip(names, session.run(names, feeds)))

        def is_deterministic(name: str, value: ir.Value) -> bool:
            """Return False if the value differs between two reference runs, as after a random op."""
            return compare("", name, replayed[name], reference[name], self._tolerances[value]).ok

        for index, cut in enumerate(cuts):
            if is_deterministic(_get_trace_name(index), cut.value):
                actual = np.concatenate([_reduce_trace(cut, results, index, rank) for rank in shards[index]])
                expected = np.concatenate(list(shards[index].values()))
                yield cut.value, compare(case.label, cut.key.name, actual, expected, self._tolerances[cut.value])
        for value in self._program.main_block.outputs:
            if (name := value.name or "") not in case.nondeterministic and is_deterministic(name, value):
                yield value, compare(case.label, name, results[name], reference[name], self._tolerances[value])

    def _shard_trace(self, cut: PlannedValue, visits: Sequence[Array], sizes: Mapping[str, int]) -> dict[int, Array]:
        """Return the trace that each rank should record. For a partial value, this is the trace after reduction."""
        empty = np.zeros(0, self._get_dtype(cut).numpy())
        layouts = [cut.bind_layout(visit.shape, sizes).with_partial(()) for visit in visits]
        return {
            rank: np.concatenate([empty, *(layout.get_shard(x, rank).ravel() for layout, x in zip(layouts, visits))])
            for rank in self._producer_ranks[cut]
        }

    def _get_dtype(self, cut: PlannedValue) -> ir.DataType:
        dtype = self._program.facts.infos[cut.value].dtype
        assert dtype is not None
        return dtype

    def _start_probed_reference(self, cuts: Sequence[PlannedValue]) -> Run:
        copy, value_copies = self._source.copy()
        inserter, blocks = ProbeInserter(copy.model), {block.graph: block for block in copy.blocks}
        for index, cut in enumerate(cuts):
            value = value_copies[cut.value]
            assert value.graph is not None
            names = _get_input_name(index), _get_trace_name(index), _get_shapes_name(index)
            inserter.add_probe(value, blocks[value.graph], self._get_dtype(cut), *names)
        inserter.finish()
        return self._source.start(copy)

    def _write_probed_ranks(self, cuts: Sequence[PlannedValue]) -> None:
        programs, inputs, outputs = self._ranks.read_programs(), [], []
        for rank, program in enumerate(programs):
            inserter, values = ProbeInserter(program), RankValues(program, self._names)
            for index, cut in enumerate(cuts):
                if rank in self._producer_ranks[cut] and (match := values.find(cut.key)):
                    input_name, trace_name = _get_input_name(index, rank), _get_trace_name(index, rank)
                    inserter.add_probe(*match, self._get_dtype(cut), input_name, trace_name)
                    inputs.append(IOSpec(input_name, self._get_dtype(cut).numpy().name, None, "", (rank,)))
                    outputs.append(replace(inputs[-1], name=trace_name))
            inserter.finish()
        self._ranks.write(programs, inputs, outputs)


def _get_input_name(index: int, rank: int | str = "unsplit") -> str:
    return f"{DOMAIN}/given/{index}/{rank}"


def _get_trace_name(index: int, rank: int | str = "unsplit") -> str:
    return f"{DOMAIN}/seen/{index}/{rank}"


def _get_shapes_name(index: int) -> str:
    return f"{DOMAIN}/shapes/{index}"


def _is_quantizing_use(use: tuple[ir.Node, int]) -> bool:
    node, operand = use
    rounds = get_traits(node).rounds_activations
    return operand == 0 and rounds is not None and rounds(node)


def _sample_evenly(values: Sequence[ir.Value], count: int) -> Sequence[ir.Value]:
    return values[:: max(math.ceil(len(values) / count), 1)]


def _split_trace(cut: PlannedValue, traces: Values, index: int) -> list[Array]:
    """Return the values of `cut` in the reference model, one for each time that its block ran."""
    flat, rank = traces[_get_trace_name(index)], len(cut.layout.dims)
    shapes = traces[_get_shapes_name(index)].reshape(-1, rank) if rank else [()] * len(flat)
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=int)
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends), shapes)]


def _get_rank_input(cut: PlannedValue, trace: Array, rank: int) -> Array:
    """Return the trace to feed `rank`. For a partial value only the first rank gets it, so the reduction is exact."""
    is_first = cut.layout.mesh.get_group(rank, cut.layout.partial)[0] == rank
    return trace if is_first else np.full_like(trace, get_identity_element(cut.layout.reduction, trace.dtype))


def _reduce_trace(cut: PlannedValue, traces: Values, index: int, rank: int) -> Array:
    """Return the trace of `rank`, reduced with the other terms of a partial value. Idle ranks contribute none."""
    group = cut.layout.mesh.get_group(rank, cut.layout.partial)
    first, *others = (traces[_get_trace_name(index, member)] for member in group)
    parts = [first, *(part for part in others if part.shape == first.shape)]
    return np.asarray(_COMBINE[cut.layout.reduction].reduce(parts), first.dtype)


def _describe_difference(value: ir.Value, comparison: Comparison) -> str:
    producer = value.producer()
    name = f"'{value.name}'"
    subject = f"{describe_node(producer)}, whose result {name}" if producer else f"the output {name}, which"
    difference = f"has {comparison.mismatch}" if comparison.mismatch else f"is off by {comparison.error:.1e}"
    return f"{subject} {difference} at {comparison.case}"
