"""Builds plans and their explanations for tests."""

import tempfile
from dataclasses import dataclass, replace

import autoparallel as ap
from autoparallel.formats.plan_record import PlanRecord
from autoparallel.plan import ShardedGraph
from autoparallel.report.explanation import explain
from autoparallel.report.layers import find_layers
from tests.support.graphs import parse_test_model

MLP = """(float[B,32] a, float[32,64] w1, float[64,32] w2, float[32] w3) => (float[B,32] o) {
    h = MatMul(a, w1)  g = Relu(h)  p = MatMul(g, w2)  o = LayerNormalization(p, w3) }"""

BRANCHES = """(float[B,32] a, bool c, float[32,64] w1, float[64,32] w2) => (float[B,32] o) {
    h = MatMul(a, w1)
    o = If(c) <then_branch = yes () => (t) { p = MatMul(h, w2)  t = Tanh(p) },
               else_branch = no () => (e) { g = Relu(h)  p = MatMul(g, w2)  e = Sin(p) }> }"""

SPECIAL_NAMES = {
    "w1": "</script><img src=x onerror=\"document.title='run'\">",
    "w2": "\x1b[2J\x07red\nMesh \u202e$(x) 'q' [bold] ",
    "w3": "-a=b*[0]",
    "p": "<!--<script>$title",
}


def rename_values(model, names):
    """Return `model` (a proto or its text) with its weights and internal values renamed by the mapping `names`."""
    model = parse_test_model(model) if isinstance(model, str) else model
    for weight in model.graph.initializer:
        weight.name = names.get(weight.name, weight.name)
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names.get(name, name) for name in side]
    return model


def plan_model(model, mesh, shard="", **options):
    """Partition `model`. If `shard` has layouts ("a=x,_ w=_,y"), propagate them instead of searching."""
    shardings = [entry.split("=") for entry in shard.split()]
    options = {"plan": "propagate" if shard else "auto", "shardings": shardings, **options}
    return ap.partition(parse_test_model(model) if isinstance(model, str) else model, mesh, **options)


def get_record(parts):
    with tempfile.TemporaryDirectory() as directory:
        parts.save(directory)
        return PlanRecord.read(directory)


def explain_parts(parts):
    record = get_record(parts)
    return explain(record, find_layers(record))


def list_collectives(explanation):
    return [collective for layer in explanation.layers for collective in layer.collectives]


def get_replicated(explanation):
    return {entry.name: entry for layer in explanation.layers for entry in layer.replicated}


@dataclass(frozen=True, eq=False)
class _OverriddenGraph(ShardedGraph):
    layouts: dict

    def get_layout(self, endpoint):
        return self.layouts.get(endpoint) or super().get_layout(endpoint)


def override_plan(context, strategies=(), layouts=()):
    """Override `strategies` of nodes and `layouts` of endpoints in the plan of `context`, without checking rules."""
    original = context.plan.sharded
    sharded = _OverriddenGraph(
        original.graph, original.mesh, original.sizes, {**original.strategies, **dict(strategies)}, dict(layouts)
    )
    context.plan = replace(context.plan, sharded=sharded)
    return context
