"""Padded batches through `from_pretrained`, on small decoders. The reference is the unsplit model on each row."""

import json
import shlex
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import assert_same, parse_test_model
from tests.support.ragged_decoder import VOCABULARY_SIZE, build_ragged_decoder, compute_row_logits, pad_batch

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [[5, 6, 7, 8, 9], [3, 4]]


@contextmanager
def load_decoder(model, model_type, directory, mesh="1"):
    (source := directory / "source").mkdir()
    onnx.save(model, source / "model.onnx")
    config = {"model_type": model_type, "architectures": ["ForCausalLM"], "vocab_size": VOCABULARY_SIZE}
    config |= {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "eos_token_id": None}
    (source / "config.json").write_text(json.dumps(config))
    ap.partition(source, mesh).save(directory / "split model")
    decoder = ap.from_pretrained(directory / "split model")
    try:
        yield decoder
    finally:
        decoder.session.close()


def build_torch_batch(side):
    import torch

    return {name: torch.from_numpy(array) for name, array in pad_batch(ROWS, side).items()}


@pytest.mark.parametrize("has_cache", [True, False])
def test_generate_on_left_padded_batch_with_group_query_attention(tmp_path, has_cache):
    model = build_ragged_decoder(has_cache)
    with load_decoder(model, "llama", tmp_path, "2" if has_cache else "1") as decoder:
        generated = decoder.generate(**build_torch_batch("left"), max_new_tokens=5, do_sample=False)[:, -5:].tolist()
        logits = decoder(**build_torch_batch("left")).logits.numpy()
    for row, new_tokens, row_logits in zip(ROWS, generated, logits):
        expected = compute_row_logits(model, row + new_tokens[:-1])
        assert_same(row_logits[-len(row) :], expected[: len(row)])
        assert new_tokens == expected[-5:].argmax(-1).tolist()


@pytest.mark.parametrize(("model_type", "expected"), [("opt", [-1, -1, -1, 0, 1, 2]), ("llama", [0, 1, 2, 3, 4, 5])])
def test_default_position_ids_follow_the_architecture(tmp_path, model_type, expected):
    model = parse_test_model("""(int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids,
        float[B,1,P,1] "past_key_values.0.key") => (float[B,S,1] logits, float[B,1,T,1] "present.0.key")
        <int64[1] second = {1}, int64[1] third = {2}> {
        positions = Cast<to=1>(position_ids)  logits = Unsqueeze(positions, third)  key = Unsqueeze(logits, second)
        "present.0.key" = Concat<axis=2>("past_key_values.0.key", key) }""")
    with load_decoder(model, model_type, tmp_path) as decoder:
        batch = pad_batch(ROWS, "left")
        prompt = decoder(**batch)
        mask = np.pad(batch["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        step = decoder(np.ones((2, 1), np.int64), mask, prompt.past_key_values)
        assert np.concatenate([prompt.logits, step.logits], 1)[1, :, 0].tolist() == expected

        with pytest.raises(InputError, match="cannot be saved") as error:
            decoder.save_pretrained(tmp_path / "copy")
    assert shlex.split(str(error.value).rpartition(": ")[2])[2] == str(tmp_path / "split model")
    assert not (tmp_path / "copy").exists()
