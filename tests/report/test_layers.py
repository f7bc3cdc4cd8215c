import random

import pytest

from autoparallel.report.layers import find_layers
from examples import transformer
from tests.support.pipelines import build_chain
from tests.support.plans import BRANCHES, explain_parts, get_record, plan_model, rename_values


def anonymize(model):
    outputs = {value.name for value in model.graph.output}
    names = [
        *(weight.name for weight in model.graph.initializer),
        *(name for node in model.graph.node for name in node.output),
    ]
    random.Random(0).shuffle(names)
    for node in model.graph.node:
        node.name = ""
    return rename_values(model, {name: f"v{index}" for index, name in enumerate(names) if name not in outputs})


@pytest.mark.parametrize("options", [{}, {"qkv": "split", "gemm": True, "cache": True, "rotary": True}], ids=str)
def test_layers_fold_without_names(options):
    model = anonymize(transformer.build(layers=5, width=32, positions=16, **options))
    explanation = explain_parts(plan_model(model, "dp=2"))
    assert [layer.copies for layer in explanation.layers] == [1, 5, 1]
    assert sum(entry.role in ("MatMul", "Gemm") for entry in explanation.layers[1].layouts) == (6 if options else 8)


def test_layer_with_different_layouts_is_listed_separately():
    layers = explain_parts(plan_model(build_chain(7), "x=2", "w3a=_,x h3=_,_ h4=_,_")).layers
    assert sum(layer.copies * layer.ops for layer in layers) == 21
    assert [layer.copies for layer in layers if layer.collectives] == [1]
    assert max(layer.copies for layer in layers) >= 2


def test_layers_fold_across_stages():
    (layer,) = explain_parts(plan_model(build_chain(6), "pp=3")).layers
    assert (layer.copies, layer.ops, layer.stages) == (6, 3, [0, 1, 2])


@pytest.mark.parametrize("model", [BRANCHES, build_chain(5), "(float[2] a) => (float[2] a) {}"], ids=range(3))
def test_every_op_is_listed_once(model):
    record = get_record(plan_model(model, "2"))
    listed = [op for layer in find_layers(record) for copy in layer.copies for op, _ in copy]
    assert sorted(listed) == list(range(len(record.ops)))
