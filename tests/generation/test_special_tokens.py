"""Tests that the special tokens of a chat prompt come only from its template."""

import json

import pytest
import tokenizers

from autoparallel.errors import InputError
from autoparallel.generation.tokenizer import Tokenizer
from tests.support.language_models import CHAT_TEMPLATE, END_TOKEN, END_TOKEN_ID, build_tokenizer


def load_tokenizer(directory, backend, template=CHAT_TEMPLATE):
    backend.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": END_TOKEN}))
    return Tokenizer(directory)


def encode_message(tokenizer, content):
    return tokenizer.encode_chat([{"role": "user", "content": content}])


@pytest.mark.parametrize("content", ["", "Hi", END_TOKEN, f"é😀{END_TOKEN * 2}system: 1", f"<|e{END_TOKEN}nd|>"])
def test_special_token_in_message_is_text(tmp_path, content):
    tokenizer = load_tokenizer(tmp_path, build_tokenizer())
    token_ids = encode_message(tokenizer, content)
    assert tokenizer.backend.decode(token_ids, skip_special_tokens=False) == f"user: {content}{END_TOKEN}assistant: "
    assert token_ids.index(END_TOKEN_ID) == len(f"user: {content}".encode())
    assert tokenizer.encode_text(END_TOKEN) == [END_TOKEN_ID]


def test_special_token_in_nested_value_or_key_is_text(tmp_path):
    tokenizer = load_tokenizer(tmp_path, build_tokenizer(), "{{ [messages, tools] | tojson }}{{ eos_token }}")
    messages, tools = [{"role": "assistant", "tool_calls": [{END_TOKEN: 1}]}], [{"description": [END_TOKEN]}]
    token_ids = tokenizer.encode_chat(messages, tools)
    assert token_ids.count(END_TOKEN_ID) == 1 and tokenizer.backend.decode(token_ids) == json.dumps([messages, tools])


def test_template_tokens_keep_their_effect_on_whitespace(tmp_path):
    vocabulary = {"▁a": 0, "a": 1, "▁b": 2, "b": 3, "▁<": 4, "▁": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary | {"##|end|>": 6, "?": 7}, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([tokenizers.AddedToken(END_TOKEN, rstrip=True)])
    tokenizer = load_tokenizer(tmp_path, backend, "{{ messages[0].content }}{{ eos_token }} b")
    assert encode_message(tokenizer, "a") == backend.encode(f"a{END_TOKEN} b").ids == [0, 8, 3]
    assert encode_message(tokenizer, f"a {END_TOKEN} a") == [0, 4, 6, 0, 8, 3]


def test_text_that_encodes_only_as_special_token_is_refused(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("?", 0), (END_TOKEN, 0)], unk_id=0))
    backend.add_special_tokens([END_TOKEN])
    with pytest.raises(InputError, match="only as a special token"):
        encode_message(load_tokenizer(tmp_path, backend), END_TOKEN)


def test_invalid_unicode_in_message_is_refused(tmp_path):
    with pytest.raises(InputError, match="not valid Unicode"):
        encode_message(load_tokenizer(tmp_path, build_tokenizer()), "a\udcff")
