"""A partition accepts and returns the same inputs and outputs as ONNX Runtime."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.npz import read_npz, write_npz
from autoparallel.runtime import run_in_process
from tests.support.graphs import (
    assert_matches_reference,
    assert_same,
    get_planned_layout,
    make_random_feeds,
    parse_test_model,
    run_reference_model,
)

ROWS = np.random.default_rng(0).standard_normal((4, 8), np.float32)


def run_command(*arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def list_weights_as_inputs(model, *names):
    weights = (weight for weight in model.graph.initializer if weight.name in names)
    model.graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    return model


def build_scaled_model():
    return parse_test_model("""(float[B,8] a, float[8,8] w1, float[8] wb, float wt) => (float[B,8] o) {
        h = MatMul(a, w1)  b = Add(h, wb)  o = Div(b, wt) }""")


@pytest.mark.parametrize("mesh", ["2", "dp=2", "pp=2"])
def test_an_input_with_a_default_may_be_fed_or_left_out(mesh):
    model = list_weights_as_inputs(build_scaled_model(), "wb", "wt")
    feeds = [{"a": ROWS}, {"a": ROWS, "wt": np.array(2, np.float32)}, {"a": ROWS, "wb": ROWS[0]}]
    assert_matches_reference(model, parts := ap.partition(model, mesh), feeds)
    assert mesh != "dp=2" or get_planned_layout(parts, "a") == "dp,_"


def test_a_default_survives_annotating_and_exporting(tmp_path):
    onnx.save(model := list_weights_as_inputs(build_scaled_model(), "wt"), tmp_path / "m.onnx")
    run_command("annotate", tmp_path / "m.onnx", "--mesh", "pp=2", "-o", tmp_path / "annotated.onnx")
    parts = ap.partition(tmp_path / "annotated.onnx", "pp=2")
    assert_matches_reference(model, parts, [{"a": ROWS}, {"a": ROWS, "wt": np.array(2, np.float32)}])
    parts.save(tmp_path / "out")
    run_command("export", tmp_path / "out", "-o", tmp_path / "export")
    graphs = [onnx.load(path).graph for path in (tmp_path / "export").glob("*.onnx")]
    assert any({"wt"} <= {v.name for v in graph.input} & {v.name for v in graph.initializer} for graph in graphs)


def test_a_file_that_lists_all_its_weights_has_no_defaults():
    model = list_weights_as_inputs(build_scaled_model(), "w1", "wb", "wt")
    model.graph.initializer.append(numpy_helper.from_array(np.array([0, -1]), "added_by_a_tool"))
    assert_matches_reference(model, parts := ap.partition(model, 2), [{"a": ROWS}])
    with pytest.raises(InputError, match="Cannot feed 'wb'"):
        assert_matches_reference(model, parts, [{"a": ROWS, "wb": ROWS[0]}])


@pytest.mark.parametrize("mesh", ["2", "pp=2"])
def test_a_scalar_may_be_fed_as_a_vector_of_one(mesh):
    model = parse_test_model("""(float[B,8] a, float s, float[8,8] w) => (float[B,8] o, float twice, float total) {
        h = MatMul(a, w)  twice = Add(s, s)  o = Mul(h, twice)  total = ReduceSum<keepdims=0>(o) }""")
    feeds = [{"a": ROWS, "s": np.full(shape, 1.5, np.float32)} for shape in ((1,), ())]
    assert_matches_reference(model, ap.partition(model, mesh), feeds)


def build_indexing_model(nodes):
    return parse_test_model(f"(float[4,8] a, int64 i, bool c) => (float[] o) {{ {nodes} }}")


INDEX_FEEDS = [{"a": ROWS, "i": np.full(shape, 1), "c": np.full(shape, True)} for shape in ((), (1,))]
BRANCHES = (
    "o = If(c) <then_branch = t () => (float[] p) { p = Neg(%s) }, else_branch = e () => (float[] q) { q = Abs(%s) }>"
)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Gather(a, i)  o = Relu(r)",
        "one = Constant<value_int=1>()  n = Add(i, one)  r = Range(i, n, one)  o = Cast<to=1>(r)",
        BRANCHES % ("a", "a"),
        """o = Loop(i, c, a) <body = b (int64 n, bool go, float[4,8] s) => (bool on, float[4,8] t) {
            on = Less(n, i)  t = Neg(s) }>""",
    ],
)
def test_an_index_a_bound_or_a_condition_may_be_fed_as_a_vector_of_one(nodes):
    assert_matches_reference(model := build_indexing_model(nodes), ap.partition(model, 2), INDEX_FEEDS)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Gather(a, i)  o = Softmax<axis=0>(r)",
        "o = Gather<axis=1>(a, i)",
        "s = Shape(i)  o = Cast<to=1>(s)",
        "f = Cast<to=1>(i)  " + BRANCHES % ("f", "f"),
    ],
)
def test_vector_of_one_is_rejected_if_it_changes_results(nodes):
    assert_matches_reference(model := build_indexing_model(nodes), parts := ap.partition(model, 2), INDEX_FEEDS[:1])
    with pytest.raises(InputError, match="'i'"):
        assert_matches_reference(model, parts, INDEX_FEEDS[1:])


def build_two_batch_model(node):
    return parse_test_model(f"(float[None,8] a, float[None,8] b) => (float[?,?] o) {{ h = Relu(b)  o = {node}(a, h) }}")


@pytest.mark.parametrize("node", ["Add", "Concat<axis=-1>"])
def test_inputs_that_are_combined_by_rows_have_one_batch(node):
    assert_matches_reference(
        model := build_two_batch_model(node), parts := ap.partition(model, "dp=2"), [{"a": ROWS, "b": -ROWS}]
    )
    assert get_planned_layout(parts, "a") == get_planned_layout(parts, "b") == "dp,_"


def test_placeholder_batches_may_differ_if_unsharded_or_freed():
    feeds, model = [{"a": ROWS, "b": ROWS[:1]}], build_two_batch_model("Add")
    with pytest.raises(InputError, match="--free-dim dim_None"):
        assert_matches_reference(model, ap.partition(model, "dp=2"), feeds)
    for name in ("None", "dim_None"):
        assert_matches_reference(model, ap.partition(model, "dp=2", free_dims=[name]), feeds)
    assert_matches_reference(model, ap.partition(model, "tp=2"), feeds)
    assert_matches_reference(stacked := build_two_batch_model("Concat<axis=0>"), ap.partition(stacked, "dp=2"), feeds)


def test_an_annotated_model_keeps_its_one_batch(tmp_path):
    onnx.save(build_two_batch_model("Add"), tmp_path / "m.onnx")
    run_command("annotate", tmp_path / "m.onnx", "--mesh", "dp=2", "-o", tmp_path / "annotated.onnx")
    parts = ap.partition(tmp_path / "annotated.onnx", devices=2)
    assert get_planned_layout(parts, "b") == "dp,_" and not parts.summary.warnings


@pytest.mark.parametrize("name", ["None", "none", "unk", "?", "-1", "dynamic", "<unknown>"])
def test_a_placeholder_names_no_size(name):
    model = parse_test_model("(float[N,N] a) => (float[?,?] o) { o = Softmax(a) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = name
    assert_matches_reference(model, ap.partition(model, "dp=2"), [{"a": ROWS}])


def test_the_error_for_a_dim_of_two_sizes_names_the_flag_that_frees_it(tmp_path):
    model = parse_test_model("(float[N,8] a, float[N,8] b) => (float[?,8] o) { o = Concat<axis=0>(a, b) }")
    onnx.save(model, tmp_path / "m.onnx")
    feeds = {"a": ROWS, "b": ROWS[:3]}
    with pytest.raises(InputError, match="--free-dim N"):
        assert_matches_reference(model, ap.partition(model, "dp=2"), [feeds])
    run_command(
        "partition", tmp_path / "m.onnx", "--mesh", "dp=2", "--free-dim", "N", "--dim", "N=4", "-o", tmp_path / "o"
    )
    assert_same(run_in_process(tmp_path / "o", feeds)["o"], run_reference_model(model, feeds)["o"])
    run_command("annotate", tmp_path / "m.onnx", "--mesh", "dp=2", "--free-dim", "N", "-o", tmp_path / "annotated.onnx")
    assert_matches_reference(model, ap.partition(tmp_path / "annotated.onnx", "dp=2"), [feeds])
    with pytest.raises(InputError, match=r"no dynamic dim 'M' to free\. Valid names: 'N'"):
        ap.partition(model, 2, free_dims=["M"])


def build_classifier(opset, labels='classlabels_strings=["cat","dog"]'):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 1]>
        main (float[B,2] a) => (seq(map(string, float)) chances) {{
            label, p = ai.onnx.ml.LinearClassifier<{labels}, coefficients=[1.0,2.0,-1.0,-2.0], intercepts=[0.0,0.5]>(a)
            q = Relu(p)  chances = ai.onnx.ml.ZipMap<{labels}>(q) }}""")


@pytest.mark.parametrize(("opset", "mesh"), [(9, "2"), (17, "dp=2"), (17, "pp=2")])
def test_a_model_may_return_maps(opset, mesh):
    model = build_classifier(opset)
    assert_matches_reference(
        model, ap.partition(model, mesh), [make_random_feeds(model, B=3)], kinds=["segments", "native"]
    )


def test_maps_pass_through_the_other_commands(tmp_path):
    onnx.save(model := build_classifier(17), tmp_path / "m.onnx")
    run_command("annotate", tmp_path / "m.onnx", "--mesh", "2", "-o", tmp_path / "annotated.onnx")
    assert onnx.load(tmp_path / "annotated.onnx").graph.output[0].type.sequence_type.elem_type.HasField("map_type")
    run_command("partition", tmp_path / "annotated.onnx", "--mesh", "2", "-o", tmp_path / "out")
    run_command("export", tmp_path / "out", "-o", tmp_path / "export")
    write_npz(tmp_path / "in.npz", feeds := make_random_feeds(model, B=3))
    run_command("run", tmp_path / "out", "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert read_npz(tmp_path / "out.npz", Manifest.read(tmp_path / "out").containers) == run_reference_model(
        model, feeds
    )


@pytest.mark.parametrize(("key", "vocabulary"), [("string", '["a","b"]'), ("int64", "[5,7]")])
def test_a_model_may_take_a_map(key, vocabulary, tmp_path):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        main (map({key}, float) m) => (float[1,2] o) {{
            v = ai.onnx.ml.DictVectorizer<{key}_vocabulary={vocabulary}>(m)  o = Neg(v) }}""")
    feeds = {"m": {"b" if key == "string" else 7: 1.5}}
    assert_matches_reference(model, parts := ap.partition(model, 2), [feeds], kinds=["segments", "native"])
    parts.save(tmp_path / "out")
    write_npz(tmp_path / "in.npz", feeds)
    assert read_npz(tmp_path / "in.npz", Manifest.read(tmp_path / "out").containers) == feeds


def test_quantized_embedding_gives_the_range_of_its_token_ids(tmp_path):
    model = parse_test_model(
        """(int64[B,S] ids, uint8[24,16] wtable, float[24,1] wscales) => (float[B,S,16] o) {
        o = com.microsoft.GatherBlockQuantized<bits=8, block_size=16>(wtable, ids, wscales) }""",
        wtable=np.zeros((24, 16), np.uint8),
    )
    ap.partition(model, "1").save(tmp_path)
    assert Manifest.read(tmp_path).inputs[0].table_rows == 24
