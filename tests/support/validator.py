"""Runs the strategies that a rule allows against the reference. Shards are cut and joined in NumPy, not by reshards."""

import re
from itertools import combinations, permutations

import numpy as np
import onnx
import onnx_ir as ir

import autoparallel as ap
from autoparallel.partitioner.checks.agreement import check_agreement
from autoparallel.plan import NodeKind
from autoparallel.rules import FactorKind, OperatorDistAttr, get_signature
from autoparallel.rules.traits import is_random
from autoparallel.runtime import run_ranks_in_process
from autoparallel.sharding import Factor, assemble_shards
from autoparallel.sharding.sizes import evaluate
from tests.support.definitions import inline_definitions
from tests.support.graphs import assert_same, run_reference_model
from tests.support.plans import override_plan

KIND_SUFFIXES = {FactorKind.PASS_THROUGH: "", FactorKind.REDUCED: "+", FactorKind.EXCHANGED: "~"}
REDUCTION_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def format_split(factor):
    """Return a splittable factor as docs/operators.md writes it."""
    return re.sub(r"(\w+)\.\d+", r"*\1", factor.name) + KIND_SUFFIXES[factor.kind]


def validate_rule(sample, layout_count=None):
    """Run the strategies of `sample` with static and with dynamic shapes, and return the splits that were covered.

    With `layout_count`, run a seeded selection of that many per model, plus one for each split that it misses.
    """
    expected = run_reference_model(sample.model, sample.feeds)
    rng, covered = np.random.default_rng(0), set()
    for model in (sample.model, _with_dynamic_dims(sample.model)):
        program = ap.load(model)
        node = program.model.graph[-1]
        facts = program.facts
        sizes = {
            name: sample.feeds[facts.symbol_origins[name][0].name].shape[facts.symbol_origins[name][1]]
            for name in facts.declared_names
        }
        strategies = list(_iter_strategies(get_signature(facts.ops[node]), sizes))
        for count, index in enumerate(rng.permutation(len(strategies))):
            strategy = strategies[index]
            splits = {format_split(factor) for factor, _ in strategy.split_factors}
            if layout_count is not None and count >= layout_count and splits <= covered:
                continue
            try:
                _check_strategy(program, node, strategy, sample.feeds, sizes, expected, rng)
            except Exception as error:
                error.add_note(f"in {sample.name}, on {strategy.mesh}, with {strategy}")
                raise
            covered |= splits
    return covered


def _with_dynamic_dims(model):
    """Make dim 0 of the first input symbolic, and likewise every other input's dim 0 of the same size."""
    dynamic = onnx.ModelProto()
    dynamic.CopyFrom(model)
    leading = [info.type.tensor_type.shape.dim[0] for info in dynamic.graph.input if info.type.tensor_type.shape.dim]
    for dim in [dim for dim in leading if dim.dim_value == leading[0].dim_value and not dim.dim_param]:
        dim.dim_param = "rows"
    return dynamic


def _iter_strategies(signature, sizes):
    """Yield even, uneven, empty and nested splits of each factor and its minor part, pairs of splits, and partial
    inputs.
    """
    splittable = [
        (index, factor.size) for index, factor in enumerate(signature.factors) if factor.kind != FactorKind.REPLICATED
    ]
    splittable = [(index, size) for index, size in splittable if size != 1]

    def build_strategy(mesh, layouts, partial=None):
        candidate = OperatorDistAttr.replicated(signature, ap.ProcessMesh(mesh))
        for index, layout in layouts.items():
            candidate = candidate and candidate.with_layout(index, layout)
        candidate = candidate and (candidate.with_partial(*partial) if partial else candidate)
        return [candidate] if candidate else []

    yield from build_strategy("x=2", {})
    for index, size in splittable:
        length = evaluate(size, sizes)
        for ranks in sorted({2, 3, min(length + 1, 5)}):
            yield from build_strategy(f"x={ranks}", {index: (Factor(size, ("x",)),)})
        yield from build_strategy("x=2,y=2", {index: (Factor(size, ("y", "x")),)})
        for major in [n for n in (2, 3) if isinstance(size, int) and size % n == 0 and size > n][:1]:
            yield from build_strategy("x=2", {index: (Factor(major), Factor(size // major, ("x",)))})
            yield from build_strategy("x=3", {index: (Factor(major, ("x",)), Factor(size // major))})
    for (first, a), (second, b) in combinations(splittable, 2):
        yield from build_strategy("x=2,y=3", {first: (Factor(a, ("x",)),), second: (Factor(b, ("y",)),)})
    for (dispatched, a), (pass_through, b) in permutations(splittable, 2):
        if signature.factors[dispatched].dispatched and signature.factors[pass_through].kind == FactorKind.PASS_THROUGH:
            for mesh, axes in [("x=2", "x"), ("x=5", "x"), ("x=2,y=2", "xy"), ("x=2,y=3", "yx")]:
                yield from build_strategy(
                    mesh, {dispatched: (Factor(a, tuple(axes)),), pass_through: (Factor(b, ("x",)),)}
                )
    for group in range(len(signature.linear)):
        for reduction in ("sum", "max", "min"):
            yield from build_strategy("x=3", {}, ("x", group, reduction))
        for index, size in splittable:
            yield from build_strategy("x=2,y=2", {index: (Factor(size, ("y",)),)}, ("x", group, "sum"))


def _check_strategy(program, node, strategy, feeds, sizes, expected, rng):
    context = ap.complete(ap.DistContext(program, strategy.mesh))
    planned = next(candidate for candidate in context.plan.graph.nodes if candidate.op is node)
    ranks, layouts, input_layouts = range(strategy.mesh.size), {}, {}
    for position, tensor in planned.operands.items():
        if tensor.value.is_graph_input() and node.inputs.count(tensor.value) == 1:
            input_layouts[tensor.value.name] = layouts[tensor.source] = strategy.attr(position)
    for position, tensor in planned.results.items():
        layouts |= {
            consumer: strategy.attr(position) for consumer in tensor.consumers if consumer.node.kind is NodeKind.OUTPUT
        }
    partitioner = ap.Partitioner(override_plan(context, {planned: strategy}, layouts))
    programs = [partitioner.partition(rank) for rank in ranks]
    check_agreement(programs)

    local = [
        {name: np.array([sizes[symbol]]) for symbol, name in rank_program.size_inputs.items()}
        for rank_program in programs
    ]
    for name, array in feeds.items():
        shards = scatter(array, input_layouts[name].bind(sizes), rng) if name in input_layouts else [array] * len(ranks)
        for rank in ranks:
            local[rank][name] = shards[rank]
    stored = [
        (inline_definitions(ir.to_proto(rank_program.main)), ir.to_proto(rank_program.startup))
        for rank_program in programs
    ]
    results = run_ranks_in_process(stored, local)
    for value, attr in zip(node.outputs, strategy.outputs):
        if value.name in expected:
            actual, reference = gather([result[value.name] for result in results], attr, sizes), expected[value.name]
            if is_random(program.facts.ops[node]):
                assert (actual.shape, actual.dtype) == (reference.shape, reference.dtype)
            else:
                assert_same(actual, reference, value.name)


def scatter(array, attr, rng):
    mesh = attr.mesh
    partials = (
        _make_partials(array, mesh.get_group_size(attr.partial), attr.reduction, rng) if attr.partial else [array]
    )
    return [attr.get_shard(partials[mesh.get_group(rank, attr.partial).index(rank)], rank) for rank in range(mesh.size)]


def _make_partials(array, count, reduction, rng):
    """Return `count` unequal partial values that reduce to `array`, of mixed sign if the dtype is signed."""
    if reduction == "sum" and array.dtype.kind in "if":
        scale = float(np.abs(array[np.isfinite(array)]).max(initial=0)) / 4 if array.dtype.kind == "f" else 3
        others = [(rng.uniform(-scale, scale, array.shape)).astype(array.dtype) for _ in range(count - 1)]
        return [np.asarray(array - sum(others), array.dtype), *others]
    owner = rng.integers(count, size=array.shape)
    neutral = (
        np.zeros_like(array)
        if reduction == "sum"
        else getattr(np, "min" if reduction == "max" else "max")(array, initial=0)
    )
    return [np.where(owner == index, array, neutral).astype(array.dtype) for index in range(count)]


def gather(shards, attr, sizes):
    """Assemble the global tensor, asserting that all replicas of a shard are equal."""
    mesh = attr.mesh
    for rank, shard in enumerate(shards):
        first = mesh.get_group(rank, tuple(axis for axis in mesh.axes if axis not in attr.axes))[0]
        assert_same(shard, shards[first], f"rank {rank}'s replica")
    if not attr.axes:
        return shards[0]
    combine = REDUCTION_UFUNCS[attr.reduction].reduce
    reduced = {
        r: np.asarray(combine([shards[m] for m in mesh.get_group(r, attr.partial)]), shards[0].dtype)
        for r in range(mesh.size)
    }
    return assemble_shards(attr.with_partial(()), reduced, sizes)
