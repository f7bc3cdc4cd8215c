import ast
import inspect
import shutil
from importlib import import_module

import numpy as np
import onnx
import onnxruntime
import pytest

import autoparallel as ap
from autoparallel.partitioner import context
from autoparallel.rules import registry
from tests.support.graphs import assert_same, count_collectives, get_planned_layout, get_weight_share


@pytest.fixture(scope="module")
def example():
    """The example's module. Its registrations are undone afterwards, so that tests of all rules do not see them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry._RULES, "_entries", dict(registry._RULES.entries))
        patch.setattr(context._DIST_OPS, "_entries", dict(context._DIST_OPS.entries))
        yield import_module("examples.custom_op")


@pytest.fixture(scope="module")
def library(example, tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("cc is not installed")
    return str(example.compile_library(tmp_path_factory.mktemp("library")))


def create_unsplit_session(example, library):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(example.build_model().SerializeToString(), options)


def test_kernel_matches_numpy_and_rejects_unsorted_ids(example, library):
    session, inputs = create_unsplit_session(example, library), example.make_inputs(5)
    inputs["cloud"] *= 2  # odd segments have no rows
    w1, w2 = map(onnx.numpy_helper.to_array, example.build_model().graph.initializer)
    expected = np.zeros((9, 64), np.float32)
    np.add.at(expected, inputs["cloud"], np.maximum(inputs["points"] @ w1, 0))
    assert_same(session.run(None, inputs)[0], expected @ w2)
    with pytest.raises(Exception, match="ids must be sorted"):
        session.run(None, inputs | {"cloud": inputs["cloud"][::-1].copy()})


@pytest.mark.usefixtures("library")
def test_main_verifies_and_runs_the_model(example, capsys):
    assert example.main() == 0
    assert "scores of shape (3, 10)" in capsys.readouterr().out


def test_example_uses_only_public_api(example):
    nodes = list(ast.walk(ast.parse(inspect.getsource(example))))
    assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and "autoparallel" in node.module]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "ap"}
    assert {"register_spmd_rule", "register_dist_op"} <= used <= {*ap.__all__, "__file__"}


def test_split_rows_verify_with_one_reduction(example, library, tmp_path):
    model = example.build_model()
    parts = ap.partition(model, "x=3", shardings={"points": "x,_"}, plan="propagate", strict=True)
    assert get_planned_layout(parts, "pooled") == "_,_ sum(x)"
    assert count_collectives(parts) == {"AllReduce": 1}
    parts.save(tmp_path)
    report = ap.verify(model, tmp_path, inputs=example.make_inputs(7), custom_ops=[library], threads=1)
    assert report.ok, report


def test_planner_shards_features_and_session_runs(example, library, tmp_path):
    model = example.build_model()
    parts = ap.partition(model, "tp=2", strict=True)
    assert (get_planned_layout(parts, "pooled"), count_collectives(parts).total(), get_weight_share(parts)) == (
        "_,tp",
        1,
        0.5,
    )
    parts.save(tmp_path)
    unsplit_session = create_unsplit_session(example, library)
    with ap.Session(tmp_path, custom_ops=[library], threads=1) as session:
        for inputs in map(example.make_inputs, (1, 5)):
            assert_same(np.asarray(session.run(None, inputs)[0]), unsplit_session.run(None, inputs)[0])
