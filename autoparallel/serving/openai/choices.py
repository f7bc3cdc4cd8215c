"""Formats the tokens of one choice, both as the deltas of a stream and as a complete result."""

import codecs
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from autoparallel.generation import Completion
from autoparallel.serving.openai.tool_calls import ToolCallParser

type TokenDecoder = Callable[[int], bytes]


class Choice(Protocol):
    def append_chunk(self, chunk: Completion) -> dict[str, Any] | None:
        """Record `chunk`. Return the choice in the stream's next event, or None if there is nothing to send yet."""

    def build_result(self) -> dict[str, Any]:
        """Return the choice in a response that is not streamed."""


class ChatChoice:
    """A choice of /v1/chat/completions.

    Args:
        decode_token: Returns a token's bytes. It is None unless log probabilities are requested.
        parser: Finds the calls, if the model may call tools.
        marker_tokens: The text of each special token that `parser` needs. The engine omits those from a chunk's text.
    """

    def __init__(
        self, decode_token: TokenDecoder | None, parser: ToolCallParser | None, marker_tokens: Mapping[int, str]
    ) -> None:
        self._decode_token, self._parser, self._marker_tokens = decode_token, parser, marker_tokens
        self._texts, self._logprobs, self._calls = list[str](), list[dict[str, Any]](), list[dict[str, Any]]()
        self._finish_reason: str | None = None

    def append_chunk(self, chunk: Completion) -> dict[str, Any] | None:
        content, self._finish_reason = chunk.text, chunk.finish_reason
        if self._parser:
            markers = "".join(self._marker_tokens.get(token_id, "") for token_id in chunk.token_ids)
            content = self._parser.append_text(content + markers)
            if chunk.finish_reason:
                remaining_content, self._calls = self._parser.finish_text()
                content += remaining_content
        delta: dict[str, Any] = {} if self._texts else {"role": "assistant", "content": ""}
        if content:
            delta["content"] = content
        if self._calls:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(self._calls)]
            self._finish_reason = "tool_calls" if chunk.finish_reason == "stop" else chunk.finish_reason
        logprobs = _format_chat_logprobs(chunk, self._decode_token) if self._decode_token else []
        self._texts.append(content)
        self._logprobs += logprobs
        if not (delta or logprobs or chunk.finish_reason):
            return None
        return {"delta": delta} | self._build_common_fields(logprobs)

    def build_result(self) -> dict[str, Any]:
        content = "".join(self._texts)
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        return {"message": message} | self._build_common_fields(self._logprobs)

    def _build_common_fields(self, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        logprobs_field = {"content": logprobs, "refusal": None} if self._decode_token else None
        return {"logprobs": logprobs_field, "finish_reason": self._finish_reason}


class TextChoice:
    """A choice of /v1/completions, whose text starts with `echo_text`. `decode_token` is as for `ChatChoice`."""

    def __init__(self, decode_token: TokenDecoder | None, echo_text: str) -> None:
        self._decode_token, self._echo_text = decode_token, echo_text
        self._deltas = list[dict[str, Any]]()
        # A chunk's text may be delayed, so offsets are counted in the tokens' own bytes.
        self._text_offset, self._offset_decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def append_chunk(self, chunk: Completion) -> dict[str, Any] | None:
        text = chunk.text if self._deltas else self._echo_text + chunk.text
        logprobs = self._format_logprobs(chunk, self._decode_token) if self._decode_token else None
        self._deltas.append(delta := {"text": text, "logprobs": logprobs, "finish_reason": chunk.finish_reason})
        return delta if any(delta.values()) else None

    def build_result(self) -> dict[str, Any]:
        deltas, logprobs = self._deltas, self._deltas[-1]["logprobs"]
        if logprobs:
            logprobs = {key: [entry for delta in deltas for entry in delta["logprobs"][key]] for key in logprobs}
        return deltas[-1] | {"text": "".join(delta["text"] for delta in deltas), "logprobs": logprobs}

    def _format_logprobs(self, chunk: Completion, decode_token: TokenDecoder) -> dict[str, list[Any]]:
        offsets, top_logprobs = [], []
        for token_id, logprob, alternatives in zip(chunk.token_ids, chunk.logprobs, chunk.top_logprobs):
            offsets.append(self._text_offset)
            self._text_offset += len(self._offset_decoder.decode(decode_token(token_id)))
            candidates = alternatives | {token_id: logprob}  # this endpoint always includes the chosen token
            top_logprobs.append({_format_token(decode_token(id_)): value for id_, value in candidates.items()})
        return {
            "tokens": [_format_token(decode_token(token_id)) for token_id in chunk.token_ids],
            "token_logprobs": chunk.logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }


def _format_chat_logprobs(chunk: Completion, decode_token: TokenDecoder) -> list[dict[str, Any]]:
    def format_entry(token_id: int, logprob: float) -> dict[str, Any]:
        token = decode_token(token_id)
        return {"token": _format_token(token), "bytes": list(token), "logprob": logprob}

    return [
        format_entry(token_id, logprob) | {"top_logprobs": [format_entry(*pair) for pair in alternatives.items()]}
        for token_id, logprob, alternatives in zip(chunk.token_ids, chunk.logprobs, chunk.top_logprobs)
    ]


def _format_token(token: bytes) -> str:
    """A token that has only a part of a character is written with escapes, so that different tokens stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
