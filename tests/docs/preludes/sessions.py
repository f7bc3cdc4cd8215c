import numpy as np
import onnx

import autoparallel as ap
from examples import transformer
from tests.support.graphs import parse_test_model

ids = np.array([[1, 2, 3]])
text = "(int64[B,T] input_ids, float[8,8] w) => (float[B,T,8] logits) { logits = Gather(w, input_ids) }"
onnx.save(parse_test_model(text), "model.onnx")
ap.partition("model.onnx", "2").save("model.2x2")

decoder_model = transformer.build(cache=True, layers=1)
ap.partition(decoder_model, "2").save("decoder.2x2")
prompt = transformer.build_feeds(decoder_model, length=5)
empty_cache = {name: prompt.pop(name) for name in list(prompt) if name.startswith("past_key_values.")}
next_token = {name: transformer.build_feeds(decoder_model, length=1, past=5)[name] for name in prompt}
