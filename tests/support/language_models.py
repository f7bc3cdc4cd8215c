"""Tiny decoders with a tokenizer, and the unsplit model's tokens to compare an engine with."""

import json
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
import tokenizers

from examples import transformer

END_TOKEN = "<|end|>"
END_TOKEN_ID = 256
VOCABULARY_SIZE = 259  # the 256 bytes, the end token, and two ids that the tokenizer lacks
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def build_tokenizer():
    """Return a tokenizer with one token for each byte, so that most characters of a random model span tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END_TOKEN])
    return tokenizer


@cache
def build_language_model():
    return transformer.build(cache=True, layers=2, width=32, vocabulary=VOCABULARY_SIZE, positions=512)


def write_language_model(directory, chat_template=CHAT_TEMPLATE):
    """Write the model into `directory` with its configs and tokenizer, as Optimum does. Return `directory`."""
    directory.mkdir(exist_ok=True)
    onnx.save(build_language_model(), directory / "model.onnx")
    build_tokenizer().save(str(directory / "tokenizer.json"))
    (directory / "config.json").write_text(json.dumps({"eos_token_id": END_TOKEN_ID}))
    (directory / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": chat_template, "eos_token": END_TOKEN})
    )
    return directory


class ReferenceDecoder:
    """Computes each token from the entire sequence with the unsplit `model`. `empty_state` feeds its states."""

    def __init__(self, model, empty_state=None):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = ort.InferenceSession(model.SerializeToString(), options)
        self._feeds = transformer.build_feeds(model, batch=1) if empty_state is None else empty_state
        self._input_names = {value.name for value in model.graph.input}

    def compute_logits(self, token_ids):
        row = np.array([token_ids])
        feeds = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(row.size)[None]}
        feeds = self._feeds | {name: value for name, value in feeds.items() if name in self._input_names}
        return self._session.run(["logits"], feeds)[0][0, -1]

    def generate_greedy(self, prompt, token_count):
        token_ids = list(prompt)
        for _ in range(token_count):
            token_ids.append(int(self.compute_logits(token_ids).argmax()))
        return token_ids[len(prompt) :]
