"""Models at the edge of the ONNX standard either match ONNX Runtime or are rejected with a clear error."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import (
    assert_matches_reference,
    get_weight_share,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)

MATMUL = "(float[3,64] a, float[64,128] w) => (float[3,128] o) { o = MatMul(a, w) }"
SOFTMAX = "(float[2,3,4] a) => (float[2,3,4] o) { o = Softmax<axis=1>(a) }"


def parse_with_header(text, opset=21, ir=10, imports=""):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}{imports}]> main {text}')


@pytest.mark.parametrize("from_file", [False, True])
def test_duplicate_initializers_must_be_equal(from_file, tmp_path):
    def get_source():
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx" if from_file else model

    model = parse_test_model(MATMUL)
    model.graph.initializer.append(model.graph.initializer[0])
    assert_matches_reference(model, ap.partition(get_source(), 2), [make_random_feeds(model)])
    assert len(model.graph.initializer) == 2
    model.graph.initializer[1].raw_data = bytes(64 * 128 * 4)
    with pytest.raises(InputError, match="two different initializers named 'w'"):
        ap.load(get_source())


@pytest.mark.parametrize(
    ("inner_values", "sibling_input", "is_defined"), [("5,6", "h", True), ("1,2", "w", True), ("5,6", "w", False)]
)
def test_body_may_shadow_an_initializer_that_no_sibling_reads(inner_values, sibling_input, is_defined):
    model = parse_with_header(f"""(float[2] a, bool c) => (float[2] o) <float[2] w = {{1,2}}> {{ h = Add(a, w)
        o = If(c) <then_branch = t () => (float[2] p) <float[2] w = {{{inner_values}}}> {{ p = Mul(h, w) }},
                   else_branch = e () => (float[2] q) {{ q = Sub(h, {sibling_input}) }}> }}""")
    with nullcontext() if is_defined else pytest.raises(InputError, match="'w' has the name of an outer value"):
        partition_and_check(model, feeds=[{"c": True}, {"c": False}])


@pytest.mark.parametrize(
    ("domains", "versions"),
    [(("", "ai.onnx"), (11, 13)), (("ai.onnx", ""), (13, 11)), (("", "ai.onnx"), (13, 9)), (("", ""), (9, 13))],
)
def test_last_import_of_an_opset_wins(domains, versions):
    model = parse_test_model(SOFTMAX)
    del model.opset_import[:]
    model.opset_import.extend(map(helper.make_opsetid, domains, versions))
    partition_and_check(model, "a=x,_,_")


def test_standard_ops_need_an_opset():
    model = parse_test_model(SOFTMAX)
    del model.opset_import[0]
    with pytest.raises(InputError, match="imports no opset"):
        ap.load(model)


@pytest.mark.parametrize(("outer", "inner"), [(18, 17), (13, 11), (11, 13), (10, 10), (9, 7), (12, 9)])
def test_a_function_runs_at_the_opset_of_its_model(outer, inner):
    header = f'<domain: "local", opset_import: ["": {inner}, "local": 1]>'
    text = f"""(float[2,3,4] a) => (float[2,3,4] o) {{ o = local.outer(a) }}
        {header} outer (x) => (y) {{ r = Relu(x)  y = local.inner<dim=1>(r) }}
        {header} inner <dim> (x) => (y) {{ y = Softmax<axis: int = @dim>(x) }}"""
    partition_and_check(parse_with_header(text, outer, imports=', "local": 1'), "a=x,_,_")


def make_sparse_tensor(dense, use_coordinates):
    indices = np.argwhere(dense) if use_coordinates else np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[dense != 0], "pruned")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), dense.shape)


@pytest.mark.parametrize(
    ("location", "use_coordinates"), [("main", False), ("main", True), ("node", True), ("body", False)]
)
def test_sparse_weight_is_split_like_a_dense_one(location, use_coordinates):
    model = parse_with_header("""(float[3,8] a, bool c) => (float[3,16] o) {
        o = If(c) <then_branch = t () => (float[3,16] p) { p = MatMul(a, pruned) },
                   else_branch = e () => (float[3,16] q) { q = Concat<axis=1>(a, a) }> }""")
    weight = make_sparse_tensor(
        np.maximum(np.random.default_rng(0).standard_normal((8, 16), np.float32), 0), use_coordinates
    )
    if location == "node":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["pruned"], sparse_value=weight))
    else:
        (model.graph if location == "main" else model.graph.node[0].attribute[0].g).sparse_initializer.append(weight)
    assert get_weight_share(partition_and_check(model, "pruned=_,x", feeds=[{"c": True}])) == 0.5


@pytest.mark.parametrize(("dims", "message"), [([2, 2], "do not fit"), ([2**20, 2**20], "more than 2 GiB")])
def test_a_sparse_weight_must_fit_its_shape(dims, message):
    model = parse_with_header("(float[3,8] a) => (o) { o = MatMul(a, pruned) }")
    model.graph.sparse_initializer.append(make_sparse_tensor(np.eye(8, dtype=np.float32), False))
    model.graph.sparse_initializer[0].dims[:] = dims
    with pytest.raises(InputError, match=message):
        ap.load(model)


@pytest.mark.parametrize("opset", [9, 11])
@pytest.mark.parametrize(
    "node",
    [
        """Loop(n, "", a) <body = b (int64 i, bool go, float[4,2] s, float[2] k) => (bool on, float[4,2] t)
            <float[2] k = {1,2}> { on = Identity(go)  t = Add(s, k) }>""",
        """Scan(a) <num_scan_inputs = 1, body = b (float[2] s, float[2] k) => (float[2] t)
            <float[2] k = {1,2}> { t = Add(s, k) }>""",
        """If(c) <then_branch = t (float[2] k) => (float[4,2] p) <float[2] k = {1,2}> { p = Add(a, k) },
            else_branch = e () => (float[4,2] q) { q = Neg(a) }>""",
    ],
    ids=["Loop", "Scan", "If"],
)
def test_a_body_may_list_its_weights_as_inputs(node, opset):
    model = parse_with_header(f"(int64 n, bool c, float[4,2] a) => (float[4,2] o) {{ o = {node} }}", opset, ir=3)
    partition_and_check(model, "a=x,_", feeds=[{"n": 3, "c": True}])
