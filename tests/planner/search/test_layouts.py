"""The layout search, compared with an exhaustive search and with Megatron's layouts."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import product

import onnx
import pytest

import autoparallel as ap
from autoparallel import planner
from autoparallel.cluster import Cluster, Link
from autoparallel.completion.propagation import SplitFactory
from autoparallel.planner.cost.model import Cost, CostModel
from autoparallel.planner.search import highs, solver
from examples import transformer
from tests.support.graphs import (
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)

GRAPHS = {
    "mlp": """(float[{m},{k}] a, float[{k},{n}] w1, float[{n},{k}] w2) => (float[{m},{k}] o) {{
        h = MatMul(a, w1)  r = Relu(h)  o = MatMul(r, w2) }}""",
    "shared": """(float[{m},{k}] a, float[{k},{n}] w) => (float[{m},{n}] o) {{
        h = MatMul(a, w)  s = Softmax(h)  o = Mul(s, h) }}""",
    "gram": """(float[{m},{k}] a, float[{k},{n}] w) => (float[{n},{n}] o) {{
        h = MatMul(a, w)  t = Transpose(h)  o = MatMul(t, h) }}""",
}


def compute_cost(sharded, costs):
    """Return the cost of `sharded`, or None if it passes a weight through a collective."""
    total = Cost()
    for node, strategy in sharded.strategies.items():
        total = total.add(costs.estimate_node(node, strategy))
    for tensor in sharded.graph.tensors:
        for required in set(map(sharded.get_layout, tensor.consumers)):
            cost = costs.estimate_reshard(sharded.get_produced_layout(tensor), required, 4)
            if tensor.from_weights and cost.collectives:
                return None
            total = total.add(cost)
    return total


def iter_all_costs(unsplit, costs):
    def list_strategies(node):
        replicated = unsplit.strategies[node]
        partial = (replicated.with_partial("x", group, "sum") for group in range(len(node.signature.linear)))
        return [
            replicated,
            *(
                split.strategy
                for split in SplitFactory(unsplit.mesh, ("x",), lambda node: node.signature).list_contiguous_splits(
                    node
                )
            ),
            *partial,
        ]

    for choice in product(*map(list_strategies, unsplit.graph.nodes)):
        if cost := compute_cost(replace(unsplit, strategies=dict(zip(unsplit.graph.nodes, choice))), costs):
            yield cost


@pytest.mark.parametrize(
    ("graph", "sizes", "ranks", "latency"),
    [
        ("mlp", (1, 1024, 1024), 2, 1e-5),
        ("mlp", (33, 255, 1001), 3, 1e-5),
        ("shared", (512, 64, 64), 4, 1e-4),
        ("shared", (33, 255, 1001), 3, 1e-5),
        ("gram", (512, 64, 64), 4, 1e-4),
        ("gram", (64, 2048, 32), 2, 1e-6),
    ],
)
def test_exact_search_matches_exhaustive_search(graph, sizes, ranks, latency, monkeypatch):
    program = ap.load(parse_test_model(GRAPHS[graph].format(**dict(zip("mkn", sizes)))))
    cluster = Cluster(inside=Link(20e9, latency))
    request = ap.DistContext(program, f"x={ranks}", cluster=cluster).build_request()
    costs = CostModel(request.mesh, request.sizes, cluster)
    all_costs = list(iter_all_costs(planner.propagate(request).sharded, costs))
    min_seconds = min(cost.seconds for cost in all_costs)

    searched = compute_cost(planner.search_plan(request, heuristics=False).sharded, costs)
    assert searched.seconds <= 1.05 * min_seconds
    assert searched.collectives == min(cost.collectives for cost in all_costs if cost.seconds <= 1.05 * min_seconds)
    monkeypatch.setattr(solver, "TOLERANCE", 1e-9)
    assert compute_cost(planner.search_plan(request, heuristics=False).sharded, costs).seconds == pytest.approx(
        min_seconds, rel=1e-5
    )


def build_megatron_shardings(model):
    """Return Megatron's layouts: column then row splits in attention and the MLP, and a split vocabulary."""
    layouts = {"embedding": "tp,_", "head": "_,tp", "out": "tp,_", "down": "tp,_"}
    layouts |= dict.fromkeys(["q", "k", "v", "qkv", "up", "gate"], "_,tp")
    names = {weight.name: weight.name.removesuffix(".weight").rpartition(".")[2] for weight in model.graph.initializer}
    return {name: layouts[part] for name, part in names.items() if part in layouts}


@pytest.mark.parametrize(
    ("mesh", "length", "options"),
    [
        ("2", 128, {}),
        ("4", 1, {"cache": True, "qkv": "reshape"}),
        ("2x2", 512, {"qkv": "split", "gemm": True, "tied": True, "cache": True}),
        ("2", 16, {"kv_heads": 2, "rotary": True, "gated": True, "cache": True}),
    ],
    ids=str,
)
def test_plan_costs_at_most_5_percent_more_than_megatron(mesh, length, options):
    model = transformer.build(width=256, vocabulary=2000, positions=16, **options)
    shardings = build_megatron_shardings(model) | ({"*_ids": "dp,_"} if "x" in mesh else {})
    common = {"dims": {"sequence_length": length}, "plan_only": True}
    annotated = ap.partition(model, mesh, shardings=shardings, plan="propagate", **common).summary
    searched = ap.partition(model, mesh, **common).summary
    assert sum(traffic.count for traffic in annotated.collectives) == 5
    assert searched.step_seconds <= 1.05 * annotated.step_seconds
    assert max(searched.weight_bytes) <= max(annotated.weight_bytes) + 0.03 * annotated.model_weight_bytes


def test_plan_is_independent_of_hash_seed(tmp_path):
    onnx.save(transformer.build(layers=1, width=256), tmp_path / "model.onnx")
    code = "import autoparallel as ap; p = ap.partition('model.onnx', devices=2); print(p, repr(p))"
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert b"(chosen)" in first
    assert first == second


def test_graph_network_is_split_by_edges():
    text = """(float[N,64] a, int64[E] source, int64[E,1] target, float[64,64] w) => (float[N,64] o) {
        x = Gather(a, source)  m = MatMul(x, w)  r = Relu(m)  o = ScatterND<reduction="add">(a, target, r) }"""
    parts = partition_and_check(
        text, mesh="x=4", dims={"N": 1000, "E": 10**6}, feeds=[{"N": 5, "E": 11}, {"N": 3, "E": 2}]
    )
    assert (get_planned_layout(parts, "r"), count_collectives(parts).total()) == ("x,_", 1)


def test_work_limit_returns_incumbent_with_note(monkeypatch):
    monkeypatch.setattr(highs, "WORK_LIMIT", 0)
    monkeypatch.setattr(highs, "MIN_CALLBACKS", 3)
    rng, values, lines = random.Random(0), ["a"], []
    for n in range(60):
        lines.append(f"s{n} = Add({rng.choice(values)}, {rng.choice(values)})  v{n} = MatMul(s{n}, w{n})")
        values.append(f"v{n}")
    weights = ", ".join(f"float[64,64] w{n}" for n in range(60))
    text = f"(float[1,64] a, {weights}) => (float[1,64] o) {{ {' '.join(lines)}  o = Sum({', '.join(values)}) }}"
    parts = partition_and_check(text, mesh="2")
    assert "reached its work limit" in parts.summary.notes[0]
    assert get_weight_share(parts) <= 0.53
