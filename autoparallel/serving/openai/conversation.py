"""Converts a chat request to the arguments of a chat template, and decides how its tools are called."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from autoparallel.serving.openai.errors import FieldError
from autoparallel.serving.openai.requests import ChatRequest, Function, Message, NamedToolChoice, ToolCall
from autoparallel.serving.openai.template_analysis import ToolSupport
from autoparallel.serving.openai.tool_calls import CallFormat, get_parameters

_TOOLS_INSTRUCTION = 'Call one of these functions, by answering with {"name": ..., "arguments": {...}} in JSON:'


@dataclass(frozen=True)
class ToolSelection:
    """The model may call `functions` in `call_format`. If `is_forced`, a JSON schema makes it call one."""

    functions: list[Function]
    call_format: CallFormat
    is_forced: bool


def select_tools(request: ChatRequest, support: ToolSupport) -> ToolSelection | None:
    """Return None if no tool may be called. Raise FieldError if the model cannot honor the request's tool_choice."""
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise FieldError("tools", "The functions in tools must have distinct names.")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if isinstance(choice, NamedToolChoice):
        if not (functions := [function for function in functions if function.name == choice.function.name]):
            raise FieldError("tool_choice", f"tool_choice names '{choice.function.name}', which is not in tools.")
    elif not functions:
        raise FieldError("tool_choice", "tool_choice 'required' needs tools.")
    if choice != "auto":
        return ToolSelection(functions, CallFormat(), is_forced=True)

    if not support.renders_tools:
        reason = "the model's chat template does not support tools"
    elif support.call_format is None:
        reason = "the model's chat template does not write a call as a JSON object with its name and arguments"
    elif any(function.strict for function in functions):
        reason = "a function is strict, and only the arguments of a forced call follow their schema"
    elif request.response_format and request.response_format.type != "text":
        reason = "response_format would exclude every call"
    else:
        return ToolSelection(functions, support.call_format, is_forced=False)
    message = f"tool_choice 'auto', the default with tools, is not supported here: {reason}."
    raise FieldError("tool_choice", f"{message}\nGive 'required', 'none' or a function.", "unsupported_value")


def build_conversation(
    request: ChatRequest, selection: ToolSelection | None, support: ToolSupport
) -> tuple[list[dict[str, Any]], list[dict[str, Any]] | None]:
    """Return the template's `messages` and `tools`. What the template would omit is written into the messages."""
    messages, function_names = list[dict[str, Any]](), dict[str, str]()
    for message in request.messages:  # a later turn may reuse a call's id
        function_names |= {call.id: call.function.name for call in message.tool_calls or ()}
        messages.append(_convert_message(message, function_names))
    if not support.renders_calls:
        messages = _inline_calls(messages)
    tools = [_convert_function(function) for function in selection.functions] if selection else None
    instructions = [request.format_description] if request.format_description else []
    if tools and not support.renders_tools:
        instructions.append("\n".join([_TOOLS_INSTRUCTION, *(_format_json(tool["function"]) for tool in tools)]))
        tools = None
    # Some templates have no system role, so the instructions join the first message.
    messages[0]["content"] = "\n\n".join([*instructions, messages[0]["content"]])
    return messages, tools


def _convert_function(function: Function) -> dict[str, Any]:
    definition = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": definition | {"parameters": get_parameters(function)}}


def _convert_message(message: Message, function_names: dict[str, str]) -> dict[str, Any]:
    """Templates test for the presence of keys, so absent fields are omitted. `function_names` is keyed by call id."""
    content = "\n".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
    if message.tool_call_id is not None and message.tool_call_id not in function_names:
        raise FieldError("messages", f"No earlier message has a tool call with the id '{message.tool_call_id}'.")
    optional_fields = {
        "name": message.name if message.tool_call_id is None else function_names[message.tool_call_id],
        "tool_call_id": message.tool_call_id,
        "tool_calls": list(map(_convert_call, message.tool_calls)) if message.tool_calls else None,
    }
    fields = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    return fields | {key: value for key, value in optional_fields.items() if value is not None}


def _convert_call(call: ToolCall) -> dict[str, Any]:
    """OpenAI's API has the arguments as a JSON text, and templates expect an object."""
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise FieldError("messages", f"The arguments of the call '{call.id}' are no JSON object: {error}.") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _inline_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Write calls as the assistant's text, and consecutive results as one message of the user."""
    turns = list[tuple[dict[str, Any], list[str]]]()
    for previous, message in zip([None, *messages], messages):
        lines = [message["content"]] if message["content"] else []
        lines += [_format_json(call["function"]) for call in message.get("tool_calls", ())]
        if message["role"] == "tool":
            lines = [f"{message['name']} returned: {message['content']}"]
        if previous and previous["role"] == "tool" and message["role"] in ("tool", "user"):
            turns[-1][1].extend(lines)
        else:
            turns.append((message, lines))
    return [
        {"role": "user" if message["role"] == "tool" else message["role"], "content": "\n".join(lines)}
        | ({"name": message["name"]} if "name" in message and message["role"] != "tool" else {})
        for message, lines in turns
    ]


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
