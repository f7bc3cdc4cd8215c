"""Tests tools with several styles of chat template, on texts that a trained model would generate."""

import json
from types import SimpleNamespace

import pytest

from autoparallel.generation import Completion
from autoparallel.generation.tokenizer import Tokenizer
from autoparallel.serving.openai.errors import FieldError
from autoparallel.serving.openai.prompts import PromptEncoder
from autoparallel.serving.openai.requests import ChatRequest, parse_request
from tests.support import language_models

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
F_CALL, G_CALL = '{"name": "f", "arguments": {"a": "</call>"}}', '{"name": "g", "arguments": {}}'
F_RESULT, G_RESULT = ("f", {"a": "</call>"}), ("g", {})
TAGS = "{% for call in calls %}<call>\n{{ call.function | tojson }}\n</call>{% endfor %}"
BARE = '{"name": "{{ calls[0].function.name }}", "parameters": {{ calls[0].function.arguments | tojson }}}'
ARRAY = "[CALLS] {{ calls | map(attribute='function') | list | tojson }}"
NAME_OUTSIDE = "<function={{ calls[0].function.name }}>{{ calls[0].function.arguments | tojson }}</function>"


def build_template(call_source):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}{{ message.role }}: "
        "{{ message.content }}{% if 'tool_calls' in message %}{% set calls = message.tool_calls %}"
        + call_source
        + "{% endif %}{{ eos_token }}{% endfor %}assistant: "
    )


def encode_chat(directory, template, **fields):
    """Return the encoded request and the tokenizer, in which [CALLS] is a special token."""
    (backend := language_models.build_tokenizer()).add_special_tokens(["[CALLS]"])
    backend.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<|end|>"}))
    encoder = PromptEncoder(SimpleNamespace(tokenizer=Tokenizer(directory), max_length=2048))
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | fields)
    return encoder.encode_chat(parse_request(body.encode(), ChatRequest)), backend


def generate_answer(directory, call_source, text, **fields):
    """Return the content and the calls for `text`, after checking that the stream has the same."""
    encoded, backend = encode_chat(directory, build_template(call_source), **fields)
    (choice,), token_ids = encoded.choices, backend.encode(text).ids
    chunks = [Completion([id_], backend.decode([id_]), None, 1, 0) for id_ in token_ids]
    chunks.append(Completion([language_models.END_TOKEN_ID], "", "stop", 1, 0))
    deltas = [event["delta"] for event in map(choice.append_chunk, chunks) if event]
    result = choice.build_result()
    content, calls = result["message"]["content"], result["message"].get("tool_calls", [])
    assert "".join(delta.get("content", "") for delta in deltas) == (content or "")
    assert deltas[-1].get("tool_calls", []) == [call | {"index": index} for index, call in enumerate(calls)]
    assert result["finish_reason"] == ("tool_calls" if calls else "stop")
    return content, [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("call_source", "text", "content", "calls"),
    [
        (TAGS, f"<call>\n{F_CALL}\n</call>\n<call>{G_CALL}</call>\n", None, [F_RESULT, G_RESULT]),
        (TAGS, f"a <b\n<call>{G_CALL}", "a <b", [G_RESULT]),
        (TAGS, f"<call>{G_CALL}</call><call>{{", "<call>{", [G_RESULT]),
        (TAGS, f"a <call>{G_CALL}</call> b <call>{G_CALL}</call>; c", "a b; c", [G_RESULT, G_RESULT]),
        (BARE, '{"name": "g", "parameters": {}}; {"name": "g", "parameters": {}}', None, [G_RESULT, G_RESULT]),
        (BARE, ' {"name": "g", "parameters": {}}', None, [G_RESULT]),
        (ARRAY, f"Yes [CALLS][{F_CALL}, {G_CALL}]", "Yes", [F_RESULT, G_RESULT]),
        (TAGS, '<call>{"name": "g", "arguments": {"a": "\\ud800"}}', None, [("g", {"a": "\ud800"})]),
    ],
)
def test_calls_are_parsed_in_the_format_of_the_template(tmp_path, call_source, text, content, calls):
    assert generate_answer(tmp_path, call_source, text) == (content, calls)


@pytest.mark.parametrize(
    ("call_source", "text"),
    [
        (TAGS, "a  b <cal"),
        (TAGS, G_CALL),
        (TAGS, 'a <call>{"name": "other", "arguments": {}}</call>'),
        (TAGS, '<call>{"name": [], "arguments": {}}</call>'),
        (TAGS, '<call>{"name": "g", "arguments": {"a": NaN}}</call>'),
        (BARE, '{"color": "red"} '),
        (BARE, "[]"),
        (BARE, 'Like {"name": "g", "parameters": {}}'),
    ],
)
def test_text_that_is_no_call_remains_content(tmp_path, call_source, text):
    assert generate_answer(tmp_path, call_source, text) == (text, [])


def test_parallel_calls_can_be_disabled(tmp_path):
    text = f"<call>{F_CALL}</call><call>{G_CALL}</call>"
    assert generate_answer(tmp_path, TAGS, text, parallel_tool_calls=False) == (None, [F_RESULT])


@pytest.mark.parametrize(
    ("template", "fields", "reason"),
    [
        (build_template(NAME_OUTSIDE), {}, "as a JSON object"),
        (build_template(TAGS), {"response_format": {"type": "json_object"}}, "response_format"),
        (build_template(TAGS), {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        (None, {}, "no chat template"),
    ],
)
def test_auto_is_refused_with_the_reason(tmp_path, template, fields, reason):
    with pytest.raises(FieldError, match=reason):
        encode_chat(tmp_path, template, **fields)


@pytest.mark.parametrize(
    ("template", "call_text", "result_text"),
    [
        (build_template(TAGS), f"<call>\n{F_CALL}\n</call>", "tool: 7<|end|>user: c"),
        (language_models.CHAT_TEMPLATE, F_CALL, "user: f returned: 7\nc"),
    ],
)
def test_prompt_has_tools_and_earlier_calls(tmp_path, template, call_text, result_text):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":"</call>"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
        {"role": "user", "content": "c"},
    ]
    history = f"a\nb<|end|>assistant: {call_text}<|end|>{result_text}<|end|>assistant: "
    prompts = {}
    for choice in ("none", "required"):
        encoded, backend = encode_chat(tmp_path, template, messages=messages, tool_choice=choice)
        prompts[choice] = backend.decode(encoded.prompts[0], skip_special_tokens=False)
    assert prompts["none"] == f"system: {history}"
    assert prompts["required"].endswith(history) and '"name": "g"' in prompts["required"]


def build_call_turn(name, results):
    call = {"id": "1", "function": {"name": name, "arguments": "{}"}}
    result_messages = [{"role": "tool", "tool_call_id": "1", "content": result} for result in results]
    return [{"role": "assistant", "tool_calls": [call]}, *result_messages]


def test_result_belongs_to_the_latest_call_with_its_id(tmp_path):
    messages = [*build_call_turn("f", ["7"]), *build_call_turn("g", ["8"])]
    encoded, backend = encode_chat(tmp_path, language_models.CHAT_TEMPLATE, messages=messages, tool_choice="none")
    prompt = backend.decode(encoded.prompts[0])
    assert "f returned: 7" in prompt and "g returned: 8" in prompt


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (build_call_turn("f", ["7"])[::-1], "No earlier message"),
        (build_call_turn("f" * 257, ["7"]), "length <= 256"),
        ([{"role": "user", "content": "", "name": "a" * 256}] * 200, "characters"),
    ],
)
def test_invalid_history_is_refused_before_tokenization(tmp_path, messages, reason):
    with pytest.raises(FieldError, match=reason):
        encode_chat(tmp_path, build_template(TAGS), messages=messages)
