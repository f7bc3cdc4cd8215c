"""Rows that each rank selects from its own tokens, as in a plain export of a mixture of experts."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.planner.search.cache import SearchCache
from tests.support.experts import build_unfused_moe
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)

BATCHES = [{"B": 1, "S": 1}, {"B": 2, "S": 3}, {"B": 5, "S": 4}]


@pytest.mark.parametrize(("mesh", "flat_gates"), [("dp=2", False), ("dp=3", True)])
def test_each_rank_routes_local_tokens(mesh, flat_gates):
    parts = partition_and_check(build_unfused_moe(flat_gates=flat_gates), mesh=mesh, feeds=BATCHES)
    assert (count_collectives(parts), get_planned_layout(parts, "rows0_0")) == ({}, "dp,_")


def test_tp_shards_experts_with_one_all_reduce_per_layer():
    parts = partition_and_check(build_unfused_moe(layers=2), mesh="2x2", feeds=BATCHES)
    assert sum(count_collectives(parts).values()) == 2
    assert get_weight_share(parts) < 0.55


def test_skewed_routing_with_empty_experts_and_ranks():
    same = np.ones((4, 3, 16))
    partition_and_check(
        build_unfused_moe(), mesh="dp=2", feeds=[{"a": same}, {"a": same * [[[1]], [[1]], [[-1]], [[-1]]]}]
    )


def test_routing_follows_from_annotation():
    assert not count_collectives(partition_and_check(build_unfused_moe(), "a=x,_,_", feeds=BATCHES))


def test_ep_shards_unfused_experts():
    parts = partition_and_check(build_unfused_moe(), mesh="ep=2", feeds=BATCHES)
    assert get_weight_share(parts) < 0.55
    assert get_planned_layout(parts, "s0") == "B:ep*S,_"


def test_routed_rows_support_micro_batches():
    parts = partition_and_check(build_unfused_moe(layers=2), mesh="pp=2,dp=2", feeds=BATCHES, micro_batches=2)
    assert parts.context.plan.batching.fixed_count == 2


def test_merged_graph_size_is_independent_of_expert_count():

    requests = [ap.DistContext(ap.load(build_unfused_moe(experts=count)), "2").build_request() for count in (24, 32)]
    few, many = (len(SearchCache().get_input(request).merged.nodes) for request in requests)
    assert few == many


SELECTED_ROWS_MODEL = """(float[B,8] a, float[8,8] w, int64[1] wzero, int64 wone, float wlimit, float[9,8] wtable)
    => (float[?,8] o) {{
    first = Gather<axis=1>(a, wone)  mask = Greater(first, wlimit)  found = NonZero(mask)  token = Squeeze(found, wzero)
    rows = Gather(a, token)  p = MatMul(rows, w)  {}
    places = Transpose(found)  o = ScatterND(a, places, q) }}"""
NON_ROW_WISE_NODES = {
    "mean over rows": "mean = ReduceMean(p, wzero)  q = Sub(p, mean)",
    "row order": "axis = Squeeze(wzero)  q = CumSum(p, axis)",
    "row count": "n = Size(p)  scale = Cast<to=1>(n)  q = Div(p, scale)",
    "token index as a value": "indices = Transpose(found)  number = Cast<to=1>(indices)  q = Add(p, number)",
    "table indexed by token": "e = Gather(wtable, token)  q = Add(p, e)",
    "local row index": "t = Transpose(a)  at = Transpose(found)  e = GatherElements<axis=1>(t, at)  q = Add(p, e)",
    "previous token": "before = Sub(token, wone)  e = Gather(a, before)  q = Add(p, e)",
}


def build_selected_rows_model(nodes):
    return parse_test_model(SELECTED_ROWS_MODEL.format(nodes), wzero=[0], wone=1, wlimit=-0.5)


def test_row_wise_op_on_selected_rows_needs_no_collective():
    assert not count_collectives(
        partition_and_check(build_selected_rows_model("q = Tanh(p)"), "a=x,_", feeds=[{"B": 1}, {"B": 7}])
    )


@pytest.mark.parametrize("nodes", NON_ROW_WISE_NODES.values(), ids=NON_ROW_WISE_NODES)
def test_rows_are_gathered_for_op_that_is_not_row_wise(nodes):
    assert count_collectives(partition_and_check(build_selected_rows_model(nodes), "a=x,_", feeds=[{"B": 7}]))[
        "AllGather"
    ]


def test_annotated_rows_keep_their_order():
    parts = partition_and_check(build_selected_rows_model("q = Tanh(p)"), "a=x,_ rows=x,_", feeds=[{"B": 7}])
    assert count_collectives(parts)["AllGather"]
