"""Prompts and results as text: the tokenizer, the chat template, stop strings and JSON schemas."""

import json

import pytest
import tokenizers

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.generation.chat_template import ChatTemplate, read_chat_template
from autoparallel.generation.grammar import GrammarCompiler
from autoparallel.generation.text_stream import TextStream
from tests.support.language_models import END_TOKEN, END_TOKEN_ID, build_tokenizer, write_language_model

TOKENIZER = build_tokenizer()
NO_END_TOKEN = {END_TOKEN_ID: -100}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    ap.partition(write_language_model(directory / "source"), "2").save(directory / "output")
    with ap.Engine(directory / "output") as engine:
        yield engine


def stream_text(text, stop_strings):
    stream, parts = TextStream(TOKENIZER, TOKENIZER.encode("prompt é").ids, stop_strings), []
    for token_id in TOKENIZER.encode(text).ids:
        parts.append(stream.append_token(token_id))
        if stream.is_stopped:
            break
    return [part for part in [*parts, stream.flush()] if part]


@pytest.mark.parametrize(
    ("text", "stop_strings", "expected"),
    [
        ("a€😀", [], ["a", "€", "😀"]),
        ("aab€c", ["ab€"], ["a"]),
        ("abac", ["abc", "cd"], ["ab", "a", "c"]),
        ("xabc", ["bc", "abc"], ["x"]),
    ],
)
def test_stream_releases_complete_characters_before_any_stop_string(text, stop_strings, expected):
    assert stream_text(text, stop_strings) == expected


def build_byte_fallback_tokenizer():
    """Return a tokenizer like Llama 2's, in which a byte's id is its value, and 256 is the word " a"."""
    vocabulary = {f"<0x{value:02X}>": value for value in range(256)} | {"▁a": 256}
    tokenizer, decoders = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])), tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize(
    ("prompt", "token_ids", "expected"),
    [
        ("€€€".encode(), [256], " a"),
        ("€€€".encode(), [*"€".encode(), 256], "€ a"),
        ([256], [*b"\n\xe2", 256, 256], "\n� a a"),
        ([256], b"b\xe2", "b"),
    ],
)
def test_stream_decodes_byte_fallback(prompt, token_ids, expected):
    stream = TextStream(build_byte_fallback_tokenizer(), prompt, [])
    assert "".join(map(stream.append_token, token_ids)) + stream.flush() == expected


@pytest.mark.parametrize("prompt", [TOKENIZER.encode("one �").ids, TOKENIZER.encode("one €").ids[:-1]])
def test_stream_does_not_repeat_a_prompt_that_ends_in_an_invalid_character(prompt):
    assert TextStream(TOKENIZER, prompt, []).append_token(TOKENIZER.token_to_id("a")) == "a"


def test_stream_finds_text_in_a_token_that_ends_in_an_incomplete_character():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "bcâ": 1}, []))  # â is the byte 0xE2
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    stream, stopping_stream = TextStream(tokenizer, [0], []), TextStream(tokenizer, [0], ["c"])
    assert stream.append_token(1) + stream.flush() == "bc"
    assert (stopping_stream.append_token(1), stopping_stream.is_stopped, stopping_stream.flush()) == ("b", True, "")


def test_chat_is_rendered_with_the_template_and_decoded(engine):
    sampling = {"max_tokens": 40, "seed": 0, "logit_bias": NO_END_TOKEN}
    chunks = list(engine.stream([{"role": "user", "content": "{{ 1 + 1 }}"}], **sampling))
    completion = engine.generate(TOKENIZER.encode(f"user: {{{{ 1 + 1 }}}}{END_TOKEN}assistant: ").ids, **sampling)
    assert [chunk.token_ids for chunk in chunks] == [[token_id] for token_id in completion.token_ids]
    assert "".join(chunk.text for chunk in chunks) == completion.text
    assert completion.text.rstrip("�") == TOKENIZER.decode(completion.token_ids).rstrip("�")


def test_end_token_and_stop_string_end_the_sequence(engine):
    completion = engine.generate("a", logit_bias={END_TOKEN_ID: 100})
    assert (completion.token_ids, completion.text, completion.finish_reason) == ([END_TOKEN_ID], "", "stop")
    completion = engine.generate("a", logit_bias={TOKENIZER.token_to_id("z"): 100}, stop="zzz")
    assert (len(completion.token_ids), completion.text, completion.finish_reason) == (3, "", "stop")


@pytest.mark.parametrize("seed", range(3))
def test_text_follows_a_json_schema(engine, seed):
    properties = {"size": {"type": "integer", "minimum": 1, "maximum": 99}, "unit": {"enum": ["€", "km"]}}
    schema = {"type": "object", "properties": properties, "required": ["size", "unit"], "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "quantity", "schema": schema}}
    completion = engine.generate("a", seed=seed, response_format=response_format)
    document = json.loads(completion.text)
    assert completion.finish_reason == "stop"
    assert document["size"] in range(1, 100)
    assert document["unit"] in ("€", "km")


def test_invalid_text_arguments_are_rejected(engine):
    with pytest.raises(InputError, match="unsupported schema"):
        engine.generate("a", response_format={"type": "json_schema", "json_schema": {"schema": {"type": "size"}}})
    with pytest.raises(InputError, match="needs the keys 'role' and 'content'"):
        engine.generate([{"role": "user", "text": "a"}])
    for content in (None, [{"type": "text", "text": "a"}]):
        with pytest.raises(InputError, match="content of chat message 0 must be a string"):
            engine.generate([{"role": "user", "content": content}])
    with pytest.raises(InputError, match="unsupported schema"):
        engine.generate("a", response_format={"type": "json_schema", "json_schema": {"schema": {"maximum": 10**40}}})
    with pytest.raises(InputError, match="needs an eos_token_id"):
        GrammarCompiler(TOKENIZER, TOKENIZER.get_vocab_size(), [])
    with pytest.raises(InputError, match="not valid Unicode"):
        engine.generate("a\udcff")


def test_template_has_the_functions_of_transformers_in_a_sandbox():
    messages = [{"role": "user", "content": "<é>"}]
    template = ChatTemplate(
        "{% generation %}{{ bos_token }}{{ messages[0] | tojson }}{% endgeneration %}", {"bos_token": "^"}
    )
    assert template.render(messages, None) == '^{"role": "user", "content": "<é>"}'
    for source, message in {"{{ raise_exception('no') }}": "no", "{{ messages.clear() }}": "unsafe"}.items():
        with pytest.raises(InputError, match=f"rejects the messages: .*{message}"):
            ChatTemplate(source, {}).render(messages, None)


def test_template_gets_the_tokens_of_special_tokens_map(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ bos_token }}"}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    assert read_chat_template(tmp_path).render([], None) == "<s>"
