"""The loss causal-lm, and labels that would train a decoder to repeat its input."""

from dataclasses import replace

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model
from tests.support.training import (
    assert_same_result,
    compute_reference_loss,
    export_model,
    run_steps,
    start_thread_trainer,
    train_in_pytorch,
)

IDS = np.array([[3, 1, 4, 1], [5, 9, 0, 0]])
PADDED_LABELS = np.where(IDS == 0, -100, IDS)
MASKS = {
    "trilu": "ones = ConstantOfShape<value=float[1] {-1e9}>(square)  mask = Trilu(ones, one)",
    "ranges": """r = Range(zero, four, one)  c = Unsqueeze(r, last)  is_later = Greater(r, c)
        f = Cast<to=1>(is_later)  mask = Mul(f, minimum)""",
    "constant": "mask = Identity(wmask)",
    "none": "mask = ConstantOfShape(square)",
}


def write_attention(query, key, mask, result):
    return f"""{result}t = Transpose<perm=[0,2,1]>({key})  {result}s = MatMul({query}, {result}t)
        {result}m = Add({result}s, {mask})  {result}p = Softmax({result}m)  {result} = MatMul({result}p, {key})  """


def build_language_model(mask, body=None, inputs="int64[B,4] ids"):
    body = body or f"e = Gather(wtable, ids)  {write_attention('e', 'e', 'mask', 'h')}"
    text = f"""({inputs}, float[10,8] wtable, float[8,10] whead, float[4,4] wmask) => (float[B,4,10] logits)
        <int64[2] square = {{4,4}}, int64 zero = {{0}}, int64 one = {{1}}, int64 four = {{4}}, int64[1] last = {{1}},
         float minimum = {{-1e9}}, float unmasked = {{0}}> {{ {MASKS[mask]}  {body}  logits = MatMul(h, whead) }}"""
    return parse_test_model(text, wmask=np.triu(np.full((4, 4), -1e9), 1) * (mask == "constant"))


def start_trainer(model, directory):
    ap.partition(model, 1, train="cross-entropy:logits", trainable="whead").save(directory)
    return start_thread_trainer(directory)


def assert_is_accepted(trainer, model, feed):
    assert trainer.step(feed, 0) == pytest.approx(compute_reference_loss(model, "cross-entropy:logits", feed), rel=1e-5)


@pytest.mark.parametrize(("mesh", "options"), [(1, {"micro_batches": 2}), ("2x2", {})])
def test_causal_lm_scores_each_position_against_the_next_label(task, tmp_path, mesh, options):
    def compute_loss(torch, values):
        logits = task.forward(torch, values)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), values.labels[:, 1:].flatten())

    batches = [batch | {"labels": np.where(batch["ids"] < 15, -100, batch["ids"])} for batch in task.batches]
    replace(task, loss="causal-lm:logits").partition(mesh, **options).save(tmp_path)
    with start_thread_trainer(tmp_path) as trainer:
        actual = run_steps(trainer, batches)
    assert_same_result(actual, train_in_pytorch(replace(task, loss="loss", forward=compute_loss, batches=batches)))


def test_causal_lm_needs_a_position_dim():
    with pytest.raises(InputError, match=r"\[batch, positions, classes\]"):
        ap.partition(
            parse_test_model("(float[B,4] x, float[4,3] w) => (float[B,3] y) { y = MatMul(x, w) }"),
            1,
            train="causal-lm:y",
        )


@pytest.mark.parametrize("mask", ["trilu", "ranges", "constant"])
def test_decoder_rejects_unshifted_labels(tmp_path, mask):
    model, repeated = build_language_model(mask), np.full((2, 4), 7)
    with start_trainer(model, tmp_path) as trainer:
        for labels in (IDS, PADDED_LABELS, PADDED_LABELS.astype(np.int32)):
            with pytest.raises(InputError, match="causal-lm:logits"):
                trainer.step({"ids": IDS, "labels": labels}, 0.1)
        assert_is_accepted(trainer, model, {"ids": IDS, "labels": np.roll(IDS, -1, 1)})
        assert_is_accepted(trainer, model, {"ids": repeated, "labels": repeated})


def test_masked_language_model_accepts_its_ids_as_labels(tmp_path):
    model = build_language_model("none")
    with start_trainer(model, tmp_path) as trainer:
        assert_is_accepted(trainer, model, {"ids": IDS, "labels": PADDED_LABELS})


def test_encoder_decoder_accepts_the_encoder_ids_as_labels(tmp_path):
    body = "e = Gather(wtable, ids)  d = Gather(wtable, decoder_ids)  " + write_attention(
        "e", "e", "unmasked", "memory"
    )
    body += write_attention("d", "d", "mask", "query") + write_attention("query", "memory", "unmasked", "h")
    model = build_language_model("trilu", body, "int64[B,4] ids, int64[B,4] decoder_ids")
    with start_trainer(model, tmp_path) as trainer:
        assert_is_accepted(trainer, model, {"ids": IDS, "decoder_ids": np.roll(IDS, 1, 1), "labels": IDS})
        with pytest.raises(InputError, match="The labels equal 'decoder_ids'"):
            trainer.step({"ids": IDS, "decoder_ids": IDS, "labels": IDS}, 0.1)


def test_batch_without_counted_label_changes_only_the_step_count(task, step_directory):
    first, second, _ = task.batches
    with start_thread_trainer(step_directory) as trainer:
        trainer.step(first, 0.1)  # the momentum would now move the weights without a gradient
        expected = export_model(trainer)
        assert np.isnan(trainer.step(second | {"labels": np.full_like(second["labels"], -100)}, 0.1))
        assert (trainer.steps, export_model(trainer)) == (2, expected)
