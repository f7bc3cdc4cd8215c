"""Tensors of the types that numpy lacks, as inputs, outputs and states of a rank."""

import gc
import json

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import autoparallel as ap
from autoparallel.runtime.worker.io_binding import run_into_buffers
from autoparallel.runtime.worker.io_cast import IOCastAdapter
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from tests.support.graphs import parse_test_model

BOUND_TYPES = ["bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"]


def get_dtype(type_name):
    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(type_name.upper()))


def run_model(text, feeds):
    """Return the outputs, and the op types of the adapted graph."""
    model = parse_test_model(text)
    border = IOCastAdapter.adapt_graph(model.graph)
    results = border.fetch_outputs(
        OrtSessionFactory().create_session(model), border.build_feed(feeds), list(border.outputs.values())
    )
    return list(map(border.restore_output, border.outputs, results)), [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("type_name", BOUND_TYPES)
@pytest.mark.parametrize("index", [np.s_[::-1], np.s_[:0], np.s_[3, ...]], ids=["strided", "empty", "scalar"])
def test_every_bit_pattern_is_bound_without_a_cast(type_name, index):
    dtype = get_dtype(type_name)
    x = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)[index]
    (y,), op_types = run_model(f"({type_name}[] x) => ({type_name}[] y) {{ y = Identity(x) }}", {"x": x})
    assert op_types == ["Identity"]
    assert (y.dtype, y.shape, y.tobytes()) == (dtype, x.shape, x.tobytes())


def test_output_that_is_an_input_does_not_alias_the_feed():
    feeds = {"x": np.array([1.5, -2], ml_dtypes.bfloat16), "z": np.float32([1.5, -2])}
    outputs, _ = run_model("(bfloat16[2] x, float[2] z) => (bfloat16[2] x, float[2] z) {}", feeds)
    for array in feeds.values():
        array[:] = 0
    gc.collect()
    assert [output.tolist() for output in outputs] == [[1.5, -2]] * 2


def test_bfloat16_output_is_written_in_place():
    x, z = np.zeros(2, ml_dtypes.bfloat16), np.float32([1.5, -2])
    session = OrtSessionFactory().create_session(
        parse_test_model("(float[2] z) => (bfloat16[2] y, float[2] z) { y = Cast<to=16>(z) }")
    )
    y, z_output = run_into_buffers(session, {"z": z}, ["y", "z"], {"y": x})
    z[:] = 0
    assert y is x
    assert x.tolist() == z_output.tolist() == [1.5, -2]


def test_packed_type_keeps_its_values():
    x = np.array([1, -8, 7, 0, 3], ml_dtypes.int4)
    (y,), _ = run_model("(int4[5] x) => (int4[5] y) { f = Cast<to=1>(x)  y = Cast<to=22>(f) }", {"x": x})
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def test_bfloat16_output_beside_a_string_input():
    x, text = np.array([1.5, -2], ml_dtypes.bfloat16), np.array(["a"], object)
    graph = "(bfloat16[2] x, string[1] s) => (bfloat16[2] y, string[1] t) { y = Identity(x)  t = Identity(s) }"
    (y, t), _ = run_model(graph, {"x": x, "s": text})
    assert (y.dtype, y.tolist(), t.tolist()) == (x.dtype, [1.5, -2], ["a"])


@pytest.mark.parametrize("executor", ["native", "segments"])
def test_bfloat16_state_is_never_cast(executor, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPARALLEL_PROFILE", str(tmp_path / "profiles"))
    model = parse_test_model(
        "(bfloat16[T,4] past, bfloat16[1,4] row) => (bfloat16[U,4] present) { present = Concat<axis=0>(past, row) }"
    )
    ap.partition(model, "x=2", shardings={"past": "_,x"}, plan="propagate").save(tmp_path / "output")
    # NaN payloads, which a cast to float32 and back does not preserve.
    rows = np.arange(0x7F81, 0x7F81 + 12, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(3, 4)
    with ap.Session(tmp_path / "output", executor=executor) as session:
        state = session.tie({"present": "past"})
        state.run([], {"past": rows[:0], "row": rows[:1]})
        state.run([], {"row": rows[1:2]})
        (present,) = state.run(["present"], {"row": rows[2:]})
    assert (present.dtype, present.tobytes()) == (rows.dtype, rows.tobytes())
    if executor == "native":
        events = json.loads(next((tmp_path / "profiles").glob("rank0_*.json")).read_text())
        op_types = {event["args"].get("op_name") for event in events}
        assert "Concat" in op_types
        assert "Cast" not in op_types
