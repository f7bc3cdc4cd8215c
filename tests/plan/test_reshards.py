"""The reshards that the cost model counts are those in the rank programs."""

from collections import Counter

import pytest

import autoparallel as ap
from autoparallel.partitioner.meta import CAUSE
from autoparallel.partitioner.values import ReshardCause
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check
from tests.support.random_graphs import make_random_case


def count_planned_steps(plan):
    steps = (
        (tensor.value, step) for tensor, path in plan.sharded.reshards.items() for hop in path for step in hop.steps
    )
    return Counter((value, step) for value, step in steps if step.is_collective)


def count_written_steps(program):
    causes = (node.outputs[0].meta.get(CAUSE) for node in program.main.graph.all_nodes() if node.domain)
    return Counter((cause.value, cause.step) for cause in causes if isinstance(cause, ReshardCause))


@pytest.mark.parametrize("seed", range(15))
def test_planned_reshards_match_rank_program(seed):
    case = make_random_case(seed)
    context = ap.DistContext(ap.load(case.model), str(case.mesh).replace("pp", "z"))
    for name, layout in dict(case.shardings).items():
        context.shard(name, layout)
    program = ap.Partitioner(context).partition(0)
    assert count_written_steps(program) == count_planned_steps(context.plan)


def test_all_reduce_is_shared_by_replicated_and_split_consumers():
    text = """(float[64,64] a, float[64,64] b, float[64,64] w) => (float[64,64] o, float[64,64] p) {
        h = MatMul(a, w)  o = Max(h, b)  p = Softmax<axis = 0>(h) }"""
    parts = partition_and_check(parse_test_model(text), "a=_,x w=x,_ b=x,_ o=x,_ p=_,_", plan="propagate")
    (h,) = (reshards for tensor, reshards in parts.context.plan.sharded.reshards.items() if tensor.value.name == "h")
    assert [step.kind for reshard in h for step in reshard.steps] == ["AllReduce", "Slice"]
    assert count_collectives(parts) == {"AllReduce": 1}
    replicated = partition_and_check(parse_test_model(text), "a=_,x w=x,_ b=_,_ o=_,_ p=_,_", plan="propagate")
    assert parts.summary.step_seconds < 1.1 * replicated.summary.step_seconds
