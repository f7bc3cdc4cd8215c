"""Derives what a chat template does with tools, by rendering example conversations."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autoparallel.errors import InputError
from autoparallel.serving.openai.tool_calls import CallFormat

if TYPE_CHECKING:
    from autoparallel.generation.chat_template import ChatTemplate

_NAME, _ARGUMENT, _ANSWER, _CALL_ID = "example_function", "example_argument", "example_answer", "example01"
_ARGUMENTS = {"key": _ARGUMENT}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "An example.", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}],
}
_RESULT = {"role": "tool", "content": _ANSWER, "tool_call_id": _CALL_ID, "name": _NAME}


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template supports.

    Attributes:
        renders_tools: Whether it describes the available tools to the model.
        renders_calls: Whether it renders earlier calls and their results.
        call_format: The format in which the model writes a call, if that is JSON.
    """

    renders_tools: bool
    renders_calls: bool
    call_format: CallFormat | None


def analyze_template(template: ChatTemplate) -> ToolSupport:
    history = _render_example(template, [_QUESTION, _CALL, _RESULT], None)
    # A call is the text that takes the position of an ordinary answer.
    answer = _render_example(template, [_QUESTION, {"role": "assistant", "content": _ANSWER}], _TOOLS)
    head, _, tail = map(str.strip, answer.partition(_ANSWER))
    call = _render_example(template, [_QUESTION, _CALL], _TOOLS).strip()
    is_aligned = _ANSWER in answer and call.startswith(head) and call.endswith(tail)
    return ToolSupport(
        renders_tools=_NAME in _render_example(template, [_QUESTION], _TOOLS),
        renders_calls=_ARGUMENT in history and _ANSWER in history,
        call_format=_derive_call_format(call.removeprefix(head).removesuffix(tail)) if is_aligned else None,
    )


def _render_example(template: ChatTemplate, messages: Sequence[Mapping[str, Any]], tools: list[Any] | None) -> str:
    """Return an empty text if the template rejects the conversation."""
    try:
        return template.render(messages, tools)
    except InputError:
        return ""


def _derive_call_format(text: str) -> CallFormat | None:
    """Return the format of `text`, if it has the example call as one JSON object between constant markers."""
    for start in (index for index, character in enumerate(text) if character == "{"):
        with suppress(ValueError):
            call, end = json.JSONDecoder().raw_decode(text, start)
            keys, values = list(call), list(call.values())
            name_key, arguments_key = keys[values.index(_NAME)], keys[values.index(_ARGUMENTS)]
            prefix, suffix = text[:start].strip(), text[end:].strip()
            if prefix.endswith("[") and suffix.startswith("]"):
                prefix, suffix = prefix[:-1].rstrip(), suffix[1:].lstrip()
            is_constant = not any(part in prefix + suffix for part in (_NAME, _CALL_ID, "{", "}"))
            return CallFormat(prefix, suffix, name_key, arguments_key) if is_constant else None
    return None
