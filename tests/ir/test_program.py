import onnx
import pytest

import autoparallel as ap
from autoparallel.sharding.sizes import evaluate
from examples import transformer
from tests.support.graphs import parse_test_model, run_reference_model


def test_block_parent_captures_and_text():
    program = ap.load(
        parse_test_model("""(bool c, float[B,2] a, float[2,9] w) => (float[B,?] o) {
        o = If(c) <then_branch = yes () => (float[B,9] r) { r = MatMul(a, w) },
                   else_branch = no () => (float[B,2] r) { r = Neg(a) }> }""")
    )
    main, then_block, else_block = program.blocks
    assert then_block.parent == else_block.parent == main
    assert [[value.name for value in block.captures] for block in program.blocks] == [[], ["a", "w"], ["a"]]
    assert str(program).splitlines() == [
        "main(%c: b8[], %a: f32[B,2]) {",
        "  weight %w: f32[2,9]",
        "  %o: f32[B,n0] = If(%c)",
        "    then_branch() {",
        "      %r: f32[B,9] = MatMul(%a, %w)",
        "      return %r",
        "    }",
        "    else_branch() {",
        "      %r: f32[B,2] = Neg(%a)",
        "      return %r",
        "    }",
        "  return %o",
        "}",
    ]


@pytest.mark.parametrize("options", [{"qkv": "slices", "gemm": True}, {"kv_heads": 2, "rotary": True}], ids=str)
def test_inferred_shapes_match_a_real_run(options):
    model = transformer.build(layers=1, cache=True, **options)
    feeds, facts = transformer.build_feeds(model, 3, 4, 5), ap.load(model).facts
    shapes = {value.name: info.shape for value, info in facts.infos.items() if value.producer()}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in shapes)
    sizes = {symbol: feeds[value.name].shape[dim] for symbol, (value, dim) in facts.symbol_origins.items()}
    expected = {name: array.shape for name, array in run_reference_model(model, feeds).items()}
    assert {name: tuple(evaluate(size, sizes) for size in shape) for name, shape in shapes.items()} == expected


def test_onnx_reference_evaluator_works_after_schemas_are_registered():
    assert onnx.defs.has("Gather", "ai.autoparallel")
    assert onnx.reference.ReferenceEvaluator(parse_test_model("(float a) => (float o) { o = Neg(a) }")).input_names == [
        "a"
    ]


def test_cycle_error_lists_the_nodes():
    with pytest.raises(ap.AutoParallelError, match="cycle: Add 'b' reads Neg 'o' reads Add 'b'"):
        ap.load(parse_test_model("(float a) => (float o) { b = Add(a, o)  o = Neg(b) }"))
