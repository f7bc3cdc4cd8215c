"""Merged parameters train separately, and stored copies of one parameter train as one."""

import json

import numpy as np
import onnx
import pytest

from autoparallel.errors import InputError, PartitionWarning
from tests.support.graphs import run_reference_model
from tests.support.training import (
    build_training_task,
    compute_reference_loss,
    export_model,
    get_weights,
    start_thread_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore::autoparallel.errors.PartitionWarning")
RANDOM = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32) / 3
NORMS = "a = LayerNormalization(x, {})  b = MatMul(a, w)  c = LayerNormalization(b, {})  y = LayerNormalization(c, {})"


def create_task(declarations, body, **weights):
    return build_training_task(f"(float[B,8] x, {declarations}) => (float[B,8] y) {{ {body} }}", None, **weights)


def train_and_export(task, directory, mesh=1, **options):
    task.partition(mesh, **options).save(directory)
    with start_thread_trainer(directory) as trainer:
        for batch in task.batches[:2]:
            trainer.step(batch, 0.1)
        model, loss = export_model(trainer), trainer.step(task.batches[0], 0)
    onnx.checker.check_model(model, full_check=True)
    assert compute_reference_loss(model, task.loss, task.batches[0]) == pytest.approx(loss, rel=1e-3)
    return model


def assert_same_training(task, reference, tmp_path, mesh=1, **options):
    """`reference` is the same model with each parameter in exactly one initializer. Returns the export of `task`."""
    actual = train_and_export(task, tmp_path / "actual", mesh, **options)
    expected = train_and_export(reference, tmp_path / "expected")
    feed = {"x": task.batches[0]["x"]}
    np.testing.assert_allclose(
        run_reference_model(actual, feed)["y"], run_reference_model(expected, feed)["y"], atol=1e-4
    )
    return actual


def create_separate_norms():
    declarations = "float[8,8] w, float[8] wa, float[8] wb, float[8] wc"
    return create_task(declarations, NORMS.format("wa", "wb", "wc"), wa=np.ones(8), wb=np.ones(8), wc=np.ones(8))


@pytest.mark.parametrize(("third_source", "mesh"), [("wa", 1), ("wb", "dp=2")])
def test_three_parameters_merged_by_identity_train_separately(third_source, mesh, tmp_path):
    body = f"wb = Identity(wa)  wc = Identity({third_source})  {NORMS.format('wa', 'wb', 'wc')}"
    task = create_task("float[8,8] w, float[8] wa", body, wa=np.ones(8))
    model = assert_same_training(task, create_separate_norms(), tmp_path, mesh)
    assert get_weights(model).keys() == {"w", "wa", "wb", "wc"}


def test_uniform_weight_of_several_layers_needs_a_flag(tmp_path):
    task = create_task("float[8,8] w, float[8] wa", NORMS.format("wa", "wa", "wa"), wa=np.ones(8))
    with pytest.raises(InputError, match="--parameter wa to train it as one, --untie wa"):
        task.partition()
    assert task.partition(parameters="wa").summary.training.trained.names == ["w", "wa"]
    assert_same_training(task, create_separate_norms(), tmp_path, untie="wa")


def test_merged_biases_of_different_matrices_train_separately(tmp_path):
    body = "a = Gemm(x, w, wa)  t = Tanh(a)  b = MatMul(t, wv)  y = Add(b, {})"
    declarations, zeros = "float[8,8] w, float[8,8] wv, float[8] wa", np.zeros(8)
    reference = create_task(f"{declarations}, float[8] wb", body.format("wb"), wa=zeros, wb=zeros)
    assert_same_training(create_task(declarations, body.format("wa"), wa=zeros), reference, tmp_path)


def test_identity_in_a_branch_is_separated(tmp_path):
    body = """a = LayerNormalization(x, wa)  s = ReduceSumSquare<keepdims=0>(x)  c = Cast<to=9>(s)
        y = If(c) <then_branch = t () => (float[B,8] p) {{ {}  p = LayerNormalization(a, wb) }},
                   else_branch = e () => (float[B,8] q) {{ q = Neg(a) }}>"""
    task = create_task("float[8] wa", body.format("wb = Identity(wa)"), wa=np.ones(8))
    reference = create_task("float[8] wa, float[8] wb", body.format(""), wa=np.ones(8), wb=np.ones(8))
    assert_same_training(task, reference, tmp_path)


TIED = "a = MatMul(x, w)  t = Tanh(a)  b = MatMul(t, wt)  y = MatMul(b, wu)"


def create_tied_copies():
    return create_task("float[8,8] w, float[8,8] wt, float[8,8] wu", TIED, w=RANDOM, wt=RANDOM.T, wu=RANDOM.T)


@pytest.mark.parametrize("mesh", [1, "tp=2", "pp=2"])
def test_transposed_copies_train_as_one(mesh, tmp_path):
    reference = create_task("float[8,8] w", f"wt = Transpose(w)  wu = Transpose(w)  {TIED}", w=RANDOM)
    weights = get_weights(assert_same_training(create_tied_copies(), reference, tmp_path, mesh))
    np.testing.assert_array_equal([weights["wt"], weights["wu"]], [weights["w"].T] * 2)


def test_float16_copy_is_exported_from_the_float32_weight(tmp_path):
    body = "a = MatMul(x, w)  c = Cast<to=1>(wt)  y = MatMul(a, c)"
    weights = get_weights(
        train_and_export(create_task("float[8,8] w, float16[8,8] wt", body, w=RANDOM, wt=RANDOM.T), tmp_path)
    )
    assert not np.array_equal(weights["w"], RANDOM)
    np.testing.assert_array_equal(weights["wt"], weights["w"].T.astype(np.float16))


def test_flags_apply_to_a_tied_weight_by_either_name():
    task = create_tied_copies()
    assert task.partition(trainable="wt").summary.training.trained.names == ["w"]
    assert task.partition(untie="w*").summary.training.trained.names == ["w", "wt", "wu"]


def test_cloned_layers_are_not_tied():
    task = create_task("float[8,8] w, float[8,8] wv", "a = MatMul(x, w)  y = MatMul(a, wv)", w=RANDOM, wv=RANDOM)
    assert task.partition().summary.training.trained.names == ["w", "wv"]


def test_note_is_a_warning_at_the_callers_line():
    with pytest.warns(PartitionWarning, match="'wt' is a copy of 'w'") as records:
        create_tied_copies().partition()
    assert records[0].filename.endswith("support/training.py")


def test_untie_through_shared_cast_is_rejected():
    task = create_task("float[8,8] w, float16[8] wa", f"s = Cast<to=1>(wa)  {NORMS.format(*'sss')}", wa=np.ones(8))
    with pytest.raises(InputError, match="layers share it through Cast 's'"):
        task.partition(untie="wa")


def test_version_1_checkpoint_of_merged_parameters_resumes(tmp_path):
    """That version trained merged parameters as one, and no gate."""
    body = "wb = Identity(wa)  a = LayerNormalization(x, wa)  b = LayerNormalization(a, wb)  c = MatMul(b, w)"
    task = create_task("float[8,8] w, float[8] wa, float[1] wg", f"{body}  y = Mul(c, wg)", wa=np.ones(8))
    task.partition(parameters="wa", freeze="wg").save(tmp_path / "merged")
    with start_thread_trainer(tmp_path / "merged") as trainer:
        trainer.step(task.batches[0], 0.1)
        trainer.save(tmp_path)
        expected_loss = trainer.step(task.batches[1], 0.1)
    arrays = dict(np.load(tmp_path / "checkpoint.npz"))
    header = json.loads(str(arrays["header"]))
    header = {key: header[key] for key in ("model", "optimizer", "moments", "weights", "steps")} | {"format_version": 1}
    np.savez(tmp_path / "checkpoint.npz", **arrays | {"header": np.array(json.dumps(header))})
    task.partition("dp=2").save(tmp_path / "separated")
    with start_thread_trainer(tmp_path / "separated") as trainer:
        trainer.load(tmp_path)
        assert trainer.step(task.batches[1], 0.1) == pytest.approx(expected_loss, rel=1e-5)
