"""Turns a request into token ids and sampling arguments. This takes time, so it runs outside the event loop."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from autoparallel.generation import Engine
from autoparallel.serving.openai.choices import ChatChoice, Choice, TextChoice, TokenDecoder
from autoparallel.serving.openai.conversation import build_conversation, select_tools
from autoparallel.serving.openai.errors import FieldError
from autoparallel.serving.openai.length_limit import LengthLimit
from autoparallel.serving.openai.requests import MAX_CHOICES, ChatRequest, CompletionRequest, list_inputs
from autoparallel.serving.openai.template_analysis import ToolSupport, analyze_template
from autoparallel.serving.openai.tool_calls import ToolCallParser, build_call_schema

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


@dataclass(frozen=True)
class EncodedRequest:
    """`choices` has the request's `n` choices for each of `prompts` in turn. `sampling` lacks the seed."""

    prompts: list[list[int]]
    sampling: dict[str, Any]
    choices: list[Choice]


class PromptEncoder:
    """Encodes requests for `engine`. Any number of threads may call it."""

    def __init__(self, engine: Engine) -> None:
        self._tokenizer = tokenizer = engine.tokenizer
        self._limit = LengthLimit(tokenizer, engine.max_length - 1)
        added_tokens = tokenizer.backend.get_added_tokens_decoder()
        self._special_tokens = {id_: token.content for id_, token in added_tokens.items() if token.special}

    def encode_chat(self, request: ChatRequest) -> EncodedRequest:
        if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise FieldError("max_tokens", "max_tokens and max_completion_tokens differ. Give only one.")
        if request.top_logprobs and not request.logprobs:
            raise FieldError("top_logprobs", "top_logprobs requires logprobs to be true.")
        selection = select_tools(request, self._tool_support)
        messages, tools = build_conversation(request, selection, self._tool_support)
        definitions = msgspec.json.encode([tools, *filter(None, (message.get("tool_calls") for message in messages))])
        texts = (value for message in messages for value in message.values() if isinstance(value, str))
        self._limit.check_character_count(len(definitions) + sum(map(len, texts)), "messages")
        prompt = self._tokenizer.encode_chat(messages, tools)
        self._limit.check_token_count(len(prompt), "messages")

        sampling = request.sampling | {"logprobs": request.logprobs, "top_logprobs": request.top_logprobs}
        sampling["max_tokens"] = request.max_completion_tokens or request.max_tokens
        decode_token = self._token_decoder if request.logprobs else None
        if selection is None:
            return EncodedRequest([prompt], sampling, [ChatChoice(decode_token, None, {}) for _ in range(request.n)])
        if selection.is_forced:  # the answer has no content, to which the request's response_format would apply
            schema = build_call_schema(selection.functions)
            sampling["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        call_format, names = selection.call_format, {function.name for function in selection.functions}
        markers = call_format.prefix + call_format.suffix
        marker_tokens = {id_: text for id_, text in self._special_tokens.items() if text in markers}
        parsers = (ToolCallParser(call_format, names, request.parallel_tool_calls) for _ in range(request.n))
        return EncodedRequest(
            [prompt], sampling, [ChatChoice(decode_token, parser, marker_tokens) for parser in parsers]
        )

    def encode_completion(self, request: CompletionRequest) -> EncodedRequest:
        inputs, has_logprobs = list_inputs(request.prompt, "prompt"), request.logprobs is not None
        if (choice_count := len(inputs) * request.n) > MAX_CHOICES:
            raise FieldError(
                "prompt", f"n times the number of prompts must be at most {MAX_CHOICES}, got {choice_count}."
            )
        if request.best_of not in (None, request.n):
            raise FieldError("best_of", f"best_of must equal n, got {request.best_of}.", "unsupported_value")
        if request.echo and has_logprobs:
            raise FieldError(
                "echo", "echo cannot be combined with logprobs, which the prompt lacks.", "unsupported_value"
            )
        if request.format_description:
            raise FieldError("response_format", "Write the description of response_format into prompt.")
        prompts = list(map(self._encode_prompt, inputs))
        sampling = request.sampling | {"logprobs": has_logprobs, "top_logprobs": request.logprobs}
        sampling["max_tokens"] = request.max_tokens or _DEFAULT_COMPLETION_TOKENS
        decode_token = self._token_decoder if has_logprobs else None
        texts = [self._decode_prompt(prompt) if request.echo else "" for prompt in inputs]
        return EncodedRequest(
            prompts, sampling, [TextChoice(decode_token, text) for text in texts for _ in range(request.n)]
        )

    def _encode_prompt(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._limit.check_character_count(len(prompt), "prompt")
            prompt = self._tokenizer.encode_text(prompt)
        self._limit.check_token_count(len(prompt), "prompt")
        return prompt

    def _decode_prompt(self, prompt: str | list[int]) -> str:
        try:
            return (
                prompt
                if isinstance(prompt, str)
                else str(self._tokenizer.backend.decode(prompt, skip_special_tokens=False))
            )
        except OverflowError:
            raise FieldError("prompt", "prompt has a token id outside the vocabulary.") from None

    @cached_property
    def _tool_support(self) -> ToolSupport:
        if (template := self._tokenizer.chat_template) is None:
            raise FieldError("messages", "The model has no chat template.\nUse /v1/completions.", "unsupported_value")
        return analyze_template(template)

    @cached_property
    def _token_decoder(self) -> TokenDecoder:
        """`tokenizers` returns only text, in which a part of a character is lost."""
        import llguidance

        try:
            vocabulary = llguidance.LLTokenizer(self._tokenizer.backend.to_str())
        except ValueError as error:
            raise FieldError("logprobs", f"logprobs does not support the model's tokenizer: {error}") from None
        # A model may have more logits than its tokenizer has tokens.
        return lambda token_id: vocabulary.decode_bytes([token_id]) if token_id < vocabulary.vocab_size else b""
