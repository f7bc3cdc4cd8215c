"""Reshards between random layouts, executed and compared with NumPy's slicing."""

import random

import numpy as np
import onnx_ir as ir
import pytest

import autoparallel as ap
from autoparallel.partitioner.checks.agreement import check_agreement
from autoparallel.plan import Endpoint
from autoparallel.runtime import run_ranks_in_process
from autoparallel.sharding import Factor, find_reshard_path
from tests.support.graphs import parse_test_model, partition_and_check
from tests.support.plans import override_plan
from tests.support.validator import gather, scatter

FACTORINGS = {1: [[1]], 5: [[5]], 6: [[6], [2, 3], [3, 2]], 12: [[12], [3, 4], [2, 3, 2], [3, 2, 2]]}


def make_random_layout(rng, mesh, shape, reduction):
    dims = [[[size, ()] for size in rng.choice(FACTORINGS.get(dim, [[dim]]))] for dim in shape]
    partial = []
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        if (chance := rng.random()) < 0.2:
            partial.append(axis)
        elif chance < 0.85:
            rng.choice(rng.choice(dims))[1] += (axis,)
    return ap.TensorDistAttr(mesh, tuple(tuple(Factor(*f) for f in dim) for dim in dims), tuple(partial), reduction)


@pytest.mark.parametrize("seed", range(50))
def test_reshard_between_random_layouts(seed):
    rng, array_rng = random.Random(seed), np.random.default_rng(seed)
    mesh = ap.ProcessMesh(rng.choice(["x=3", "x=2,y=2", "x=2,y=3", "x=2,y=2,z=2"]))
    dims = ",".join(rng.choices(["1", "5", "6", "12", "B"], k=rng.randint(1, 3)))
    program = ap.load(
        parse_test_model(f"(int32[{dims}] a) => (int32[{dims}] o) {{ o = Identity(a) }}", rng.choice([11, 21]))
    )
    graph, sizes = program.model.graph, {"B": rng.choice([1, 2, 7])}
    shape, reduction = program.facts.infos[graph.inputs[0]].shape, rng.choice(["sum", "max"])
    source, target = (make_random_layout(rng, mesh, shape, reduction) for _ in range(2))
    context = ap.complete(ap.DistContext(program, mesh))
    input_node, copy, output = context.plan.graph.nodes
    layouts = {
        Endpoint(input_node, 0): source,
        Endpoint(copy, 0): source,
        Endpoint(copy, 1): source,
        Endpoint(output, 0): target,
    }
    override_plan(context, layouts=layouts)
    programs = [ap.Partitioner(context).partition(rank) for rank in range(mesh.size)]
    check_agreement(programs)

    array = array_rng.integers(-99, 99, source.bind(sizes).shape, np.int32)
    feeds = [{"a": shard, "B.size": np.array([sizes["B"]])} for shard in scatter(array, source.bind(sizes), array_rng)]
    results = run_ranks_in_process(
        [(ir.to_proto(rank_program.main), ir.to_proto(rank_program.startup)) for rank_program in programs], feeds
    )
    np.testing.assert_array_equal(gather([result["o"] for result in results], target, sizes), array)


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        ("_,_", "x,y", ["Slice", "Slice"]),
        ("x,_", "_,x", ["AllToAll"]),
        ("x+y,_", "_,_", ["AllGather"]),
        ("x+y,_", "x,_", ["AllGather"]),
        ("_,_ sum(x)", "_,x", ["ReduceScatter"]),
        ("_,_ sum(x+y)", "_,_", ["AllReduce"]),
        ("_,_ sum(x)", "y,_", ["Slice", "AllReduce"]),
        ("_,_", "_,_ max(x)", ["ToPartial"]),
    ],
)
def test_reshard_path_has_the_expected_steps(source, target, steps):
    layouts = (ap.TensorDistAttr.parse(text, ap.ProcessMesh("x=2,y=3"), (7, 7)) for text in (source, target))
    assert [step.kind for step in find_reshard_path(*layouts)] == steps


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize(
    "shard", ["r=_,2*3:x,_,_ o=_,_,_,_", "r=_,_,_,_ o=_,2*3:x,_,_", "r=_,2*3:x,_,_ o=_,_,x,_", "a=_,_,x,_ f=_,_"]
)
def test_reshard_of_an_inner_factor_handles_a_globally_empty_dim(shard, opset):
    text = """(float[B,6,P,4] a) => (float[B,6,P,4] o, float[N,4] f) {
        r = Relu(a)  o = Neg(r)  f = Flatten<axis=3>(a) }"""
    partition_and_check(
        parse_test_model(text, opset), shard, feeds=[{"B": 2, "P": 0}, {"B": 0, "P": 3}, {"B": 2, "P": 1}]
    )
