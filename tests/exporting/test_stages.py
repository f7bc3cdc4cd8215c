"""Stage files are standard ONNX, and run in sequence."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from autoparallel.cli import command
from autoparallel.exporting import export_stages
from autoparallel.exporting.inputs import DIMS_CHECK
from examples import transformer
from tests.exporting.runners import assert_matches_reference, get_names, run_stages
from tests.support.graphs import make_random_feeds, parse_test_model
from tests.support.pipelines import build_chain
from tests.support.plans import plan_model


def export_and_check(directory, model, mesh, all_feeds, **options):
    plan_model(model, mesh, **options).save(directory / "parts")
    paths = [directory / "out" / f"stage{n}.onnx" for n in range(export_stages(directory / "parts", directory / "out"))]
    for feeds in all_feeds:
        outputs = run_stages(directory / "out", feeds)
        assert_matches_reference({name: outputs[name] for name in get_names(model.graph.output)}, model, feeds)
    stages = [onnx.load(path, load_external_data=False) for path in paths]
    for path, stage in zip(paths, stages):
        onnx.checker.check_model(path, full_check=True)
        assert b"ai.autoparallel" not in path.read_bytes()
        assert stage.opset_import == model.opset_import
    return [(get_names(stage.graph.input), get_names(stage.graph.output)) for stage in stages]


@pytest.mark.parametrize("opset", [11, 21])
def test_sent_value_becomes_output_and_next_input(tmp_path, opset):
    model = parse_test_model(build_chain(3), opset)
    interfaces = export_and_check(tmp_path, model, "pp=3", [make_random_feeds(model, B=5)], micro_batches=2)
    assert interfaces == [(["h0"], ["h1"]), (["h1"], ["h2"]), (["h2"], ["h3"])]


def test_a_value_skips_stages_and_keeps_one_name(tmp_path):
    model = parse_test_model("""(float[4,8] x, float[8,8] w0, float[8,8] w1, float[8,8] w2)
        => (float[4,8] y, float[4,8] a, float[4,8] x) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  c = MatMul(b, w2)  y = Add(c, a) }""")
    interfaces = export_and_check(tmp_path, model, "pp=3,tp=1", [make_random_feeds(model)], cuts=["a", "b"])
    assert interfaces == [(["x"], ["a", "x"]), (["a"], ["b"]), (["b", "a"], ["y"])]


def test_a_stage_with_no_work_has_a_file_too(tmp_path):
    model = parse_test_model("(float[4,8] x, float[8,8] w) => (float[4,8] y) { y = MatMul(x, w) }")
    assert export_and_check(tmp_path, model, "pp=2", [make_random_feeds(model)]) == [
        ([], ["stage0.done"]),
        (["x"], ["y"]),
    ]


def test_a_cache_stays_with_its_layer(tmp_path):
    model = transformer.build(cache=True, layers=2)
    interfaces = export_and_check(tmp_path, model, "pp=2", [transformer.build_feeds(model)], objective="throughput")
    caches = [{name for name in inputs if name.startswith("past")} for inputs, _ in interfaces]
    assert all(caches) and caches[0].isdisjoint(caches[1])


def test_model_barrier_is_removed(tmp_path):
    model = parse_test_model("""(float[4,8] x, float[8,8] w0, float[8,8] w1) => (float[4,8] y) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  y = Identity(b) }""")
    reference = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.node[-1].op_type, model.graph.node[-1].domain = "AsyncNetBarrier", "ai.autoparallel"
    model.opset_import.add(domain="ai.autoparallel", version=1)
    plan_model(model, "pp=2").save(tmp_path / "parts")
    export_stages(tmp_path / "parts", tmp_path / "out")
    assert_matches_reference(
        {"y": run_stages(tmp_path / "out", feeds := make_random_feeds(reference))["y"]}, reference, feeds
    )


def test_equal_dims_are_checked_when_no_node_reads_sizes(tmp_path):
    model = parse_test_model("""(float[B,8] x, float[B,8] z, float[8,8] w0, float[8,8] w1) => (float[B,8] y) {
        s = Add(x, z)  a = MatMul(s, w0)  y = MatMul(a, w1) }""")
    export_and_check(tmp_path, model, "pp=2", [make_random_feeds(model, B=2)])
    with pytest.raises(Exception, match=DIMS_CHECK):
        run_stages(tmp_path / "out", make_random_feeds(model, B=2, z=np.ones((1, 8))))


LOOP = """(float[4,8] x, int64 trips, float[8,8] w0, float[8,8] w1) => (float[4,8] y) {
    y = Loop<body = g(int64 i, bool c, float[4,8] h) => (bool go, float[4,8] b) {
        a = MatMul(h, w0)  b = MatMul(a, w1)  go = Identity(c) }>(trips, , x) }"""
BRANCH = """(float[4,8] x, bool c, float[8,8] w0, float[8,8] w1) => (float[4,8] y) {
    y = If<then_branch = t() => (float[4,8] b) { a = MatMul(x, w0)  b = MatMul(a, w1) },
           else_branch = e() => (float[4,8] n) { n = Neg(x) }>(c) }"""
TIED = """(int64[4] ids, float[64,8] w, float[8,32] w0, float[32,8] w1) => (float[4,64] y) {
    e = Gather(w, ids)  u = MatMul(e, w0)  h = MatMul(u, w1)  t = Transpose(w)  y = MatMul(h, t) }"""


@pytest.mark.parametrize(
    ("text", "mesh", "reason"),
    [
        (LOOP, "pp=2", "Loop 'y/Loop' runs through stages"),
        (BRANCH, "pp=2", "If 'y/If' runs through stages 0 and 1"),
        (TIED, "pp=2", "Stage 1 sends 'h' back to stage 0"),
        (build_chain(2), "pp=2,tp=2", "needs a mesh of pp alone"),
        (build_chain(2), "dp=2", "needs a mesh of pp alone"),
    ],
    ids=["loop", "branch", "tied", "two axes", "no pp"],
)
def test_plan_without_sequential_stages_is_rejected(tmp_path, text, mesh, reason):
    plan_model(text, mesh).save(tmp_path / "parts")
    result = CliRunner().invoke(command, ["export", str(tmp_path / "parts"), "-o", str(tmp_path / "out"), "--stages"])
    assert result.exit_code == 2 and reason in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_value_beyond_float16_reaches_the_next_stage(tmp_path):
    model = parse_test_model("(float16[4] a) => (float16[4] o) { p = Mul(a, a)  o = Div(p, a) }")
    export_and_check(tmp_path, model, "pp=2", [make_random_feeds(model, a=[300] * 4)], cuts=["p"])
