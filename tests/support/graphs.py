"""Helpers that build small models from ONNX's text syntax and compare their partitions with ONNX Runtime."""

import os
import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import autoparallel as ap
from tests.support.definitions import inline_definitions
from tests.support.executors import run_output_directory

ort.set_default_logger_severity(4)
_MAX_PROCESS_COUNT = 8  # larger meshes run on threads, because a rank process takes about a second to start
# On x86 without VNNI, a product with int8 weights of more than 7 bits saturates, in a way that depends on the split.
_INTEGER_LIMITS = {"bool": 2, "int8": 64, "uint8": 100}


def parse_test_model(text, opset=21, **weights):
    """Parse a graph. Inputs whose names start with w become initializers: random ones, unless given in `weights`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> main {text}')
    rng = np.random.default_rng(1)
    for info in [info for info in model.graph.input if info.name.startswith("w")]:
        model.graph.initializer.append(numpy_helper.from_array(_make_array(info, weights, rng), info.name))
        model.graph.input.remove(info)
    return model


def make_random_feeds(model, **overrides):
    """Return random inputs for `model`. `overrides` has the size of each symbolic dim, and any fixed inputs."""
    rng = np.random.default_rng(2)
    return {info.name: _make_array(info, overrides, rng) for info in model.graph.input}


def _make_array(info, overrides, rng):
    tensor_type = info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    if info.name in overrides:
        return np.asarray(overrides[info.name], dtype)
    shape = [overrides[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor_type.shape.dim]
    if dtype.kind in "iub":
        return np.asarray(rng.integers(0, _INTEGER_LIMITS.get(dtype.name, 3), shape), dtype)
    scale = shape[0] ** -0.5 if info.name.startswith("w") and len(shape) > 1 else 1
    return np.asarray(rng.standard_normal(shape) * scale, dtype)


def run_reference_model(model, feeds):
    """Return the outputs of the unsplit `model` on ONNX Runtime, by name."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(inline_definitions(model).SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def assert_same(actual, expected, name="", min_scale=1e-6):
    """Assert that floats agree to 1e-4 of the tensor's scale (float16 to 4e-3), and that all other types are equal."""
    if not isinstance(expected, np.ndarray):
        assert type(actual) is type(expected), name
        for pair in zip(actual, expected, strict=True) if isinstance(expected, list) else ():
            assert_same(*pair, name)
        assert isinstance(expected, list) or actual == expected, name
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{name}: {actual.dtype}{actual.shape}, not {expected.shape}"
    )
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, name)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=min_scale))
    tolerance = 4e-3 if expected.dtype == np.float16 else 1e-4
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, tolerance * scale, err_msg=name)


def assert_matches_reference(model, parts, all_feeds, min_scale=1e-6, kinds=None):
    """Assert that `parts` gives the outputs of `model` for each of `all_feeds`.

    `kinds` names executors from the table in `executors.py`. The default is the environment variable TEST_EXECUTORS.
    """
    default_kinds = os.environ.get("TEST_EXECUTORS", "segments") if len(parts) <= _MAX_PROCESS_COUNT else "segments"
    kinds = kinds or default_kinds.split()
    with tempfile.TemporaryDirectory() as directory:
        parts.save(directory)
        for feeds in all_feeds:
            results = {kind: run_output_directory(kind, directory, feeds) for kind in kinds}
            for name, expected in run_reference_model(model, feeds).items():
                for kind, actual in results.items():
                    assert_same(actual[name], expected, f"{name} on {kind}", min_scale)


def partition_and_check(model, shard="", mesh="x=2", feeds=({},), **options):
    """Partition `model`, a ModelProto or its text, compare the results with the reference, and return the parts.

    `shard` has annotations such as "a=x,_ w=_,y". If it is given, the default plan only propagates them. Each entry of
    `feeds` has the overrides for one call of `make_random_feeds`.
    """
    model = parse_test_model(model) if isinstance(model, str) else model
    shardings = [entry.split("=") for entry in shard.split()]
    parts = ap.partition(model, mesh, shardings=shardings, **{"plan": "propagate" if shard else "auto", **options})
    assert_matches_reference(model, parts, [make_random_feeds(model, **overrides) for overrides in feeds])
    return parts


def count_collectives(parts):
    """Return the number of collectives of each kind, on the rank that has the most."""
    return Counter({traffic.kind: traffic.count for traffic in parts.summary.collectives})


def get_weight_share(parts):
    """Return the largest fraction of the model's weight bytes that any rank holds."""
    summary = parts.summary
    return max(summary.weight_bytes) / summary.model_weight_bytes


def get_planned_layout(parts, name):
    return str(parts.context.dist_attr(name))
