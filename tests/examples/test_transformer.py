import numpy as np
import onnx
import onnxruntime
import pytest

from examples.transformer import build, build_feeds


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"qkv": "split", "gemm": True, "tied": True},
        {"qkv": "slices", "kv_heads": 1},
        {"qkv": "reshape"},
        {"heads": 6, "kv_heads": 3, "rotary": True, "gated": True},
    ],
    ids=str,
)
def test_cached_decoding_matches_full_sequence(options):
    model = build(width=48, cache=True, **options)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    full_feed = build_feeds(model, batch=3, length=6)
    logits, *caches = session.run(None, full_feed)

    last_token_feed = full_feed | {name: full_feed[name][:, 5:] for name in ("input_ids", "position_ids")}
    last_token_feed |= {value.name: cache[:, :, :5] for value, cache in zip(model.graph.input[3:], caches)}
    np.testing.assert_allclose(session.run(["logits"], last_token_feed)[0], logits[:, 5:], atol=1e-4)

    uncached = build(width=48, **options)
    session = onnxruntime.InferenceSession(uncached.SerializeToString())
    np.testing.assert_allclose(session.run(None, build_feeds(uncached, batch=3, length=6))[0], logits, atol=1e-4)
