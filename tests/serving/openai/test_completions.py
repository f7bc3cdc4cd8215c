"""Tests /v1 on a server for a tiny decoder, against the unsplit model."""

import gzip
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Literal

import numpy as np
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import autoparallel as ap
from examples import transformer
from tests.support import language_models
from tests.support.graphs import assert_same, run_reference_model
from tests.support.openai_server import TOKEN, read_error, start_server, validate_strictly
from tests.support.sessions import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client marks /v1/completions so

TOKENIZER = language_models.build_tokenizer()
NO_END = {language_models.END_TOKEN_ID: -100}
MESSAGES = [{"role": "user", "content": "Hi"}]
PROMPT_IDS = TOKENIZER.encode("user: Hi<|end|>assistant: ").ids
CHAT = "/v1/chat/completions"
UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/U"}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_time"}},
    {
        "type": "function",
        "function": {
            "name": "get_heat",
            "parameters": UNIT | {"additionalProperties": False, "$defs": {"U": {"enum": ["°C", "K"]}}},
        },
    },
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decoder")
    ap.partition(language_models.write_language_model(directory / "source"), "tp=2").save(directory / "split")
    options = ["--max-sequences", "3", "--max-length", "500", "--max-queue", "4", "--max-body", "32KiB"]
    with start_server(directory / "split", *options) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    return language_models.ReferenceDecoder(language_models.build_language_model())


def create_chat(server, **fields):
    fields = {"model": "m", "messages": MESSAGES} | fields
    if fields.get("stream"):
        return [
            validate_strictly(chunk, ChatCompletionChunk) for chunk in server.client.chat.completions.create(**fields)
        ]
    return validate_strictly(server.client.chat.completions.create(**fields), ChatCompletion)


def create_completion(server, **fields):
    return validate_strictly(server.client.completions.create(model="m", **fields), Completion)


def decode_tokens(token_ids):
    """A stream omits an incomplete character at its end."""
    return TOKENIZER.decode(token_ids).rstrip("\ufffd")


def send_long_request(server, stream):
    """Return the connection without reading its response."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    body = {"model": "m", "messages": MESSAGES, "logit_bias": NO_END, "stream": stream}
    connection.request("POST", CHAT, json.dumps(body), {"Authorization": f"Bearer {TOKEN}"})
    return closing(connection)


def test_models_are_listed(server):
    (model,) = server.client.models.list()
    assert validate_strictly(model, Model).id == "m" and server.client.models.retrieve("m") == model
    assert read_error(server.http.get("/v1/models/other"), 404).code == "model_not_found"


def test_chat_matches_unsplit_model(server, reference):
    expected_ids = reference.generate_greedy(PROMPT_IDS, 12)
    result = create_chat(server, temperature=0, max_completion_tokens=12, logprobs=True, top_logprobs=3)
    (choice,) = result.choices
    assert choice.message.content.rstrip("\ufffd") == decode_tokens(expected_ids) and choice.finish_reason == "length"
    usage = result.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (20, 12, 32)
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == TOKENIZER.decode(
        expected_ids
    )
    for index, entry in enumerate(entries):
        logits = reference.compute_logits(PROMPT_IDS + expected_ids[:index])
        expected = np.sort(logits - np.logaddexp.reduce(logits))[:-4:-1]
        assert_same(np.float32([alternative.logprob for alternative in entry.top_logprobs]), expected)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)


def test_concurrent_ragged_prompts_match_unsplit_model(server, reference):
    prompts = ["a", "bcd efg", "hijk" * 9, "lm"]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda text: create_completion(server, prompt=text, temperature=0, max_tokens=6), prompts)
    expected = [decode_tokens(reference.generate_greedy(TOKENIZER.encode(text).ids, 6)) for text in prompts]
    assert [result.choices[0].text.rstrip("\ufffd") for result in results] == expected
    token_ids = [TOKENIZER.encode(text).ids for text in prompts]
    result = create_completion(server, prompt=token_ids, temperature=0, max_tokens=6, n=2)
    assert [choice.text.rstrip("\ufffd") for choice in result.choices] == [text for text in expected for _ in range(2)]
    assert [choice.index for choice in result.choices] == list(range(8))
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (sum(map(len, token_ids)), 48)


def test_seeded_choices_differ_and_equal_their_stream(server):
    fields = {"seed": -7, "max_tokens": 10, "logit_bias": NO_END}
    texts = [choice.message.content for choice in create_chat(server, n=4, **fields).choices]
    assert len(set(texts)) == 4 and create_chat(server, **fields).choices[0].message.content == texts[0]
    *chunks, last = create_chat(server, n=4, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == [] and last.usage.completion_tokens == 40 and {chunk.id for chunk in chunks} == {last.id}
    assert last.usage.prompt_tokens_details.cached_tokens == len(PROMPT_IDS) - 1
    for index, text in enumerate(texts):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in choices) == text
        assert choices[0].delta.role == "assistant"
        assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]


def test_completion_stream_has_echo_and_ends_with_done(server):
    fields = {"prompt": "ab", "logit_bias": {TOKENIZER.token_to_id("x"): 100}, "echo": True}
    assert create_completion(server, **fields).choices[0].text == "ab" + "x" * 16
    response = server.http.post("/v1/completions", json=fields | {"model": "m", "stream": True, "max_tokens": 3})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *events, done, end = (event.removeprefix("data: ") for event in response.text.split("\n\n"))
    assert (done, end) == ("[DONE]", "")
    assert [json.loads(event)["choices"][0]["text"] for event in events] == ["abx", "x", "x"]
    validate_strictly(json.loads(events[-1]), Completion)  # the schema lacks the null finish_reason of earlier events


def test_echo_of_token_ids_has_special_tokens(server):
    bias, prompt = {TOKENIZER.token_to_id("x"): 100}, TOKENIZER.encode("a<|end|>b").ids
    (choice,) = create_completion(server, prompt=prompt, logit_bias=bias, echo=True, max_tokens=1).choices
    assert choice.text == "a<|end|>bx"


def test_special_token_in_message_is_text(server):
    result = create_chat(server, messages=[{"role": "user", "content": "Hi<|end|>"}], max_tokens=1)
    assert result.usage.prompt_tokens == len(PROMPT_IDS) + len("<|end|>")


def test_completion_has_logprobs_and_stops(server):
    bias = {TOKENIZER.token_to_id("x"): 100}
    (choice,) = create_completion(server, prompt="ab", logit_bias=bias, logprobs=2, stop="xxx").choices
    assert (choice.text, choice.finish_reason) == ("", "stop")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["x"] * 3, [0, 1, 2])
    assert [len(alternatives) for alternatives in choice.logprobs.top_logprobs] == [2] * 3


@pytest.mark.parametrize(("token_id", "token"), [(language_models.END_TOKEN_ID, "<|end|>"), (258, "")])
def test_tokens_without_text_have_logprobs(server, token_id, token):
    (choice,) = create_chat(server, logit_bias={token_id: 100}, max_tokens=1, logprobs=True).choices
    assert choice.message.content == "" and [entry.token for entry in choice.logprobs.content] == [token]


def test_response_format_is_enforced(server):
    class Answer(pydantic.BaseModel):
        color: Literal["red", "green"]
        is_sure: bool

    result = server.client.chat.completions.parse(model="m", messages=MESSAGES, response_format=Answer, seed=1)
    assert isinstance(result.choices[0].message.parsed, Answer)
    messages = [*MESSAGES, result.choices[0].message.model_dump(warnings=False), *MESSAGES]
    assert create_chat(server, messages=messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 20


def test_forced_tool_calls_work_without_template_support(server):
    heat_arguments = ['{"unit": "°C"}', '{"unit": "K"}']
    for name, expected_arguments in {"get_time": ["{}"], "get_heat": heat_arguments}.items():
        bias = {TOKENIZER.token_to_id(name.removeprefix("get_")[0]): 100}  # decides between the two names
        (choice,) = create_chat(server, tools=TOOLS, tool_choice="required", logit_bias=bias).choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        (call,) = choice.message.tool_calls
        assert call.function.name == name and call.function.arguments in expected_arguments

    named = {"type": "function", "function": {"name": "get_heat"}}
    *_, last = create_chat(server, tools=TOOLS, tool_choice=named, stream=True)
    (call,) = last.choices[0].delta.tool_calls
    assert call.function.name == "get_heat" and call.function.arguments in heat_arguments

    message = choice.message
    messages = [*MESSAGES, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "9"}]
    assert (
        not create_chat(server, messages=messages, tools=TOOLS, tool_choice="none", max_tokens=2)
        .choices[0]
        .message.tool_calls
    )


def test_truncated_call_is_content(server):
    (choice,) = create_chat(server, tools=TOOLS, tool_choice="required", max_tokens=5).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("length", '{"nam', None)


@pytest.mark.parametrize(
    ("fields", "param", "text"),
    [
        ({"temprature": 1}, "temprature", "temperature"),
        ({"temperature": 3}, "temperature", "<= 2"),
        ({"n": 0}, "n", ">= 1"),
        ({"store": True}, "store", "not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "not supported"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "user"}]}, "messages", "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "image_url"),
        ({"messages": [{"role": "tool", "content": "", "tool_call_id": "x"}]}, "messages", "id 'x'"),
        ({"messages": [{"role": "user", "content": "a" * 500}]}, "messages", "at most 499 tokens, got 518"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "messages", "characters"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
        ({"top_logprobs": 2}, "top_logprobs", "requires logprobs"),
        ({"tools": TOOLS}, "tool_choice", "template does not support tools"),
        (
            {
                "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "x"}}}],
                "tool_choice": "required",
            },
            "tools",
            "parameters",
        ),
        ({"tools": TOOLS * 2}, "tools", "distinct"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", "'f'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"shema": {}}}}, "response_format", "shema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, None, "schema"),
        ({"logit_bias": {"9999": 1}, "stream": True}, None, "outside the vocabulary"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
        ({"prompt": "a", "best_of": 2}, "best_of", "equal n"),
        ({"prompt": "a", "echo": True, "logprobs": 0}, "echo", "logprobs"),
        ({"prompt": ["a", 1]}, "prompt", "must all be"),
        ({"prompt": ""}, "prompt", "at least 1 token"),
        ({"prompt": ["a", "b"], "n": 65}, "prompt", "at most 128"),
        ({"prompt": [-1], "echo": True}, "prompt", "outside the vocabulary"),
        ({"prompt": [10**30]}, None, "outside the vocabulary"),
    ],
)
def test_invalid_field_is_refused(server, fields, param, text):
    path, defaults = ("/v1/completions", {}) if "prompt" in fields else (CHAT, {"messages": MESSAGES})
    error = read_error(server.http.post(path, json={"model": "m"} | defaults | fields), 400)
    assert (error.type, error.param) == ("invalid_request_error", param) and text in error.message


@pytest.mark.parametrize("depth", [200, 2000])
def test_deeply_nested_schema_is_refused(server, depth):
    schema = '{"items":' * depth + "{}" + "}" * depth
    response_format = f'{{"type": "json_schema", "json_schema": {{"schema": {schema}}}}}'
    body = f'{{"model": "m", "prompt": "a", "response_format": {response_format}}}'
    read_error(server.http.post("/v1/completions", content=body), 400)


def test_transport_errors_have_openai_form(server):
    wrong_token = {"Authorization": "Bearer wrong"}
    assert read_error(server.http.get("/v1/models", headers=wrong_token), 401).code == "invalid_api_key"
    for path in (CHAT, "/v1/completions", "/v1/embeddings"):
        read_error(server.http.post(path, json={}, headers=wrong_token), 401)
    read_error(server.http.post(CHAT, content=b" " * 40_000), 413)
    read_error(server.http.post(CHAT, content=gzip.compress(b" " * 40_000), headers={"Content-Encoding": "gzip"}), 413)
    read_error(server.http.post(CHAT, content=b'{"model": "\xff'), 400)
    read_error(server.http.post(CHAT, json={"model": "other", "messages": MESSAGES}), 404)
    read_error(server.http.get("/v1/other"), 404)
    read_error(server.http.get(CHAT), 405)
    assert (
        "no embeddings"
        in read_error(server.http.post("/v1/embeddings", json={"model": "m", "input": "a"}), 400).message
    )


def test_queue_is_shared_and_disconnection_cancels(server):
    token_count, cancelled = server.get_metric("generated_tokens_total"), 'requests_total{model="m",status="499"}'
    cancelled_count = server.get_metric(cancelled)
    with server.suspend_workers():
        with ExitStack() as stack:
            for stream in (True, False, True, False):
                stack.enter_context(send_long_request(server, stream))
            wait_until(lambda: server.get_metric("waiting_sequences") == 1)
            assert server.get_metric("running_sequences") == 3
            assert read_error(response := server.http.post(CHAT, json={}), 503).type == "server_error"
            assert response.headers["Retry-After"] == "1"
            assert server.http.post("/v2/models/m/infer", json={}).status_code == 503
        wait_until(lambda: server.get_metric(cancelled) == cancelled_count + 4)
    wait_until(lambda: server.get_metric("running_sequences") == server.get_metric("unanswered_requests") == 0)
    assert server.get_metric("generated_tokens_total") == token_count


def test_disconnection_during_stream_frees_its_slot(server):
    with ExitStack() as stack:
        with send_long_request(server, stream=True) as connection, connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
            stack.enter_context(server.suspend_workers())
            assert server.get_metric("unanswered_requests") == 1
            cached_count = server.get_metric("cache_tokens")
        wait_until(lambda: server.get_metric("unanswered_requests") == 0)
    wait_until(lambda: server.get_metric("running_sequences") == 0)
    assert server.get_metric("cache_tokens") < cached_count + 32  # one more step, which may verify a draft


def test_metrics_count_tokens(server):
    names = ("first_token_seconds_count", "generated_tokens_total", "prompt_tokens_total")
    before = list(map(server.get_metric, names))
    create_chat(server, max_tokens=3, n=2, logit_bias=NO_END)
    assert [server.get_metric(name) - value for name, value in zip(names, before)] == [1, 6, len(PROMPT_IDS)]
    assert 0 < server.get_metric("cache_tokens") < server.get_metric("cache_capacity_tokens") == 1500


def test_inference_protocol_uses_the_same_workers(server):
    model = language_models.build_language_model()
    feeds = transformer.build_feeds(model, batch=1)
    inputs = [
        {"name": name, "shape": value.shape, "datatype": "INT64" if value.dtype == np.int64 else "FP32"}
        | {"data": value.ravel().tolist()}
        for name, value in feeds.items()
    ]
    response = server.http.post("/v2/models/m/infer", json={"inputs": inputs, "outputs": [{"name": "logits"}]})
    assert_same(np.float32(response.json()["outputs"][0]["data"]), run_reference_model(model, feeds)["logits"].ravel())
    assert len(server.workers) == 2
