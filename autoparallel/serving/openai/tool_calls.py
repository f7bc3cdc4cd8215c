"""Finds tool calls in generated text, and builds the JSON schema that forces one."""

import json
import secrets
import string
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from autoparallel.serving.openai.errors import FieldError
from autoparallel.serving.openai.requests import Function

_CALL_ID_LENGTH = 9  # Mistral's templates reject any other
_JSON_STARTS = ("{", "[")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object, or an array of them, between `prefix` and `suffix`. Both may be empty."""

    prefix: str = ""
    suffix: str = ""
    name_key: str = "name"
    arguments_key: str = "arguments"


class ToolCallParser:
    """Splits one choice's text into content and calls. Text that is no valid call of `names` remains content.

    Content is released until a call may start. The rest is parsed when the text ends. Without a prefix, a call can
    start only at the beginning of the text.
    """

    def __init__(self, call_format: CallFormat, names: Collection[str], allows_parallel_calls: bool) -> None:
        self._format, self._names, self._allows_parallel_calls = call_format, names, allows_parallel_calls
        self._pending_text, self._has_content, self._is_in_call = "", False, False

    def append_text(self, text: str) -> str:
        """Return the content that `text` releases."""
        self._pending_text = text = self._pending_text + text
        if self._is_in_call:
            return ""
        if prefix := self._format.prefix:
            self._is_in_call = prefix in text
            starts = (start for start in range(len(text)) if prefix.startswith(text[start : start + len(prefix)]))
            content = text[: next(starts, len(text))].rstrip()
        else:
            self._is_in_call = not self._has_content and text.lstrip().startswith(_JSON_STARTS)
            content = "" if self._is_in_call else text.rstrip()
        self._pending_text = text[len(content) :]
        self._has_content |= bool(content)
        return content

    def finish_text(self) -> tuple[str, list[dict[str, Any]]]:
        """Return the remaining content, and the calls in OpenAI's form."""
        text, prefix = self._pending_text, self._format.prefix
        content, calls = "", list[dict[str, Any]]()
        while self._is_in_call and text and (start := text.find(prefix)) >= 0:
            new_calls, rest = self._parse_calls(text[start + len(prefix) :])
            if not new_calls:
                break
            content, text = content + text[:start].rstrip(), rest
            calls += new_calls
        return content + text, calls if self._allows_parallel_calls else calls[:1]

    def _parse_calls(self, text: str) -> tuple[list[dict[str, Any]], str]:
        """Return the calls in the JSON value at the start of `text`, and the text after their suffix."""
        text, name_key, arguments_key = text.lstrip(), self._format.name_key, self._format.arguments_key
        try:
            value, end = json.JSONDecoder().raw_decode(text)
            calls = []
            for call in value if isinstance(value, list) else [value]:
                match call:
                    case dict() if call.get(name_key) in self._names and isinstance(call.get(arguments_key), dict):
                        calls.append(_format_call(call[name_key], call[arguments_key]))
                    case _:
                        return [], text
        except ValueError, TypeError, RecursionError:
            return [], text
        return calls, self._skip_call_end(text[end:])

    def _skip_call_end(self, text: str) -> str:
        """Remove the suffix from the start of `text`, and the separators after it unless content follows them."""
        if (suffix := self._format.suffix) and text.lstrip().startswith(suffix):
            text = text.lstrip().removeprefix(suffix)
        rest = text.lstrip(string.whitespace + ",;")
        return rest if not rest or rest.startswith(self._format.prefix or _JSON_STARTS) else text


def build_call_schema(functions: Iterable[Function]) -> dict[str, Any]:
    """Return the schema of one call of any of `functions`, in the default `CallFormat`."""
    import llguidance

    alternatives = []
    for index, function in enumerate(functions):
        # With its own $id, a nested schema is the root for its references, such as "#/$defs/City".
        arguments = {"$id": f"json-schema:///function/{index}", "type": "object"} | get_parameters(function)
        properties = {"name": {"const": function.name}, "arguments": arguments}
        alternatives.append(_NO_PARAMETERS | {"properties": properties, "required": list(properties)})
    schema = {"anyOf": alternatives}
    if error := llguidance.LLMatcher.validate_grammar(llguidance.LLMatcher.grammar_from_json_schema(schema)):
        raise FieldError("tools", f"The parameters of a function have an unsupported schema: {error}")
    return schema


def get_parameters(function: Function) -> dict[str, Any]:
    return function.parameters or _NO_PARAMETERS


def _format_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    # A lone surrogate, which JSON can escape, has no UTF-8 encoding.
    encoded_arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": encoded_arguments.decode()}}
