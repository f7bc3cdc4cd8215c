"""Renders chat messages with a model's Jinja template, in a sandbox that has the functions of transformers."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from autoparallel.errors import InputError
from autoparallel.generation.model_config import read_json


class ChatTemplate:
    """`special_tokens` are the template's variables, such as `bos_token`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _format_json
        functions = {"raise_exception": _raise_error, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template is invalid: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Collection[Any] | None) -> str:
        for index, message in enumerate(messages):
            if "role" not in message or not message.keys() & {"content", "tool_calls"}:
                raise InputError(f"Chat message {index} needs the keys 'role' and 'content', got {list(message)}.")
            content = message.get("content")  # a template would render any other type as its repr
            if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
                raise InputError(f"The content of chat message {index} must be a string, got {type(content).__name__}.")
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=True)
        except Exception as error:  # a template can raise any error
            raise InputError(f"The model's chat template rejects the messages: {error}") from None


def read_chat_template(directory: Path) -> ChatTemplate | None:
    config = read_json(directory / "tokenizer_config.json", dict[str, Any])
    source = config.get("chat_template")
    if (path := directory / "chat_template.jinja").exists():
        source = path.read_text("utf-8-sig")
    elif isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    config = read_json(directory / "special_tokens_map.json", dict[str, Any]) | config
    tokens = {name: token for name, token in config.items() if name.endswith("_token") and token}
    special_tokens = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
    return ChatTemplate(source, special_tokens) if source else None


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _format_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
