import numpy as np
import onnx
import onnxruntime

from examples.greedy_decoding import wrap_in_loop
from examples.transformer import build

PROMPT = np.array([[5, 9, 2], [70, 1, 33]])


def generate(stop_token, prompt, count):
    model = wrap_in_loop(build(width=32, cache=True), stop_token)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"prompt": prompt, "max_new_tokens": np.array(count)})[0]


def test_loop_matches_decoding_without_cache():
    session = onnxruntime.InferenceSession(build(width=32).SerializeToString())
    tokens = PROMPT
    for _ in range(8):
        mask = np.ones_like(tokens)
        (logits,) = session.run(None, {"input_ids": tokens, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1})
        tokens = np.hstack([tokens, logits[:, -1:].argmax(-1)])
    np.testing.assert_array_equal(generate(-1, PROMPT, 8), tokens)


def test_row_repeats_stop_token_until_all_rows_stop():
    unstopped = generate(-1, PROMPT, 8)
    stop = unstopped[0, 3]
    assert generate(stop, PROMPT[:1], 8).tolist() == [[5, 9, 2, stop]]
    tokens = generate(stop, PROMPT, 8)
    assert tokens.shape[1] > 4
    assert set(tokens[0, 3:]) == {stop}
    np.testing.assert_array_equal(tokens[1], unstopped[1, : tokens.shape[1]])
