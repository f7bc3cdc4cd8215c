"""The bodies of requests. Each field is honored, refused, or declared here to have no effect on the answer."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

import msgspec
from msgspec import Meta, Struct

from autoparallel.errors import InputError, suggest_name
from autoparallel.serving.openai.errors import FieldError

MAX_CHOICES = 128  # in one request, over all its prompts
_MAX_INPUTS = 2048
_MAX_PARAM_LENGTH = 128  # an unknown field's name is quoted in the error

type _Inputs = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
type _Identifier = Annotated[str, Meta(max_length=256)]  # a prompt may repeat a function's name for each result
type _Penalty = Annotated[float, Meta(ge=-2, le=2)]
type _TokenCount = Annotated[int, Meta(ge=1)]
type _LogprobCount = Annotated[int, Meta(ge=0, le=20)]


class _Object(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class TextPart(_Object, frozen=True):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Any = None  # no effect


class FunctionCall(_Object, frozen=True):
    name: _Identifier
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds it to a response


class ToolCall(_Object, frozen=True):
    id: _Identifier
    function: FunctionCall
    type: Literal["function"] = "function"
    index: int | None = None  # remains from a stream


class Message(_Object, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: _Identifier | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: _Identifier | None = None
    # Clients copy these from a response.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Any = None
    parsed: Any = None

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"tool_calls needs the role 'assistant', got '{self.role}'")
        if (self.tool_call_id is not None) != (self.role == "tool"):
            raise ValueError("tool_call_id must be given if and only if the role is 'tool'")
        if self.content is None and self.role != "assistant":
            raise ValueError(f"the role '{self.role}' needs content")


class Function(_Object, frozen=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object, frozen=True):
    type: Literal["function"]
    function: Function


class _FunctionName(_Object, frozen=True):
    name: str


class NamedToolChoice(_Object, frozen=True):
    type: Literal["function"]
    function: _FunctionName


class _JsonSchema(_Object, frozen=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None  # the schema is always enforced


class ResponseFormat(_Object, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(_Object, frozen=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # no effect


class ModelRequest(Struct, frozen=True, kw_only=True):
    unsupported_fields: ClassVar[Mapping[str, str]] = {}  # each with the reason

    model: str
    user: str | None = None  # no effect


class GenerationRequest(ModelRequest, frozen=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int | None = None
    max_tokens: _TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        """The arguments of `Engine.submit` that mean the same in both endpoints."""
        names = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "logit_bias")
        return {name: getattr(self, name) for name in (*names, "stop", "response_format")}

    @property
    def format_description(self) -> str | None:
        json_schema = self.response_format.json_schema if self.response_format else None
        return json_schema.description if json_schema else None


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    unsupported_fields = {
        "audio": "The model generates only text.",
        "function_call": "Use tool_choice.",
        "functions": "Use tools.",
        "moderation": "The server has no moderation model.",
        "reasoning_effort": "The server cannot control the model's reasoning.",
        "verbosity": "Ask for it in a message.",
        "web_search_options": "The server cannot search.",
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool = False
    top_logprobs: _LogprobCount = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: tuple[Literal["text"]] = ("text",)
    store: Literal[False] = False
    # These have no effect on the answer.
    metadata: dict[str, str] | None = None
    prediction: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    unsupported_fields = {"suffix": "Write the model's fill-in-the-middle tokens into prompt."}

    prompt: _Inputs
    logprobs: _LogprobCount | None = None
    echo: bool = False
    best_of: int | None = None


class EmbeddingRequest(ModelRequest, frozen=True, kw_only=True):
    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None


def parse_request[Request: ModelRequest](body: bytes, schema: type[Request]) -> Request:
    """Decode `body` one field at a time, so that an error has its field's name. Null selects a field's default."""
    try:
        document = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request cannot be read: {error}.") from None
    fields, values = {field.name: field for field in msgspec.structs.fields(schema)}, {}
    for name, raw_value in document.items():
        if name not in fields and name not in schema.unsupported_fields:
            name = name[:_MAX_PARAM_LENGTH]
            raise FieldError(name, f"There is no field '{name}'. {suggest_name(name, fields)}", "unknown_parameter")
        if raw_value == msgspec.Raw(b"null"):
            continue
        if reason := schema.unsupported_fields.get(name):
            raise FieldError(name, f"{name} is not supported. {reason}", "unsupported_parameter")
        try:
            values[name] = msgspec.json.decode(raw_value, type=fields[name].type)
        except (ValueError, RecursionError) as error:
            raise FieldError(name, f"{name} is invalid or not supported: {error}.", "invalid_value") from None
    for name, field in fields.items():
        if field.required and name not in values:
            raise FieldError(name, f"The field '{name}' is required.", "missing_required_parameter")
    return schema(**values)


def list_inputs(inputs: _Inputs, param: str) -> list[str | list[int]]:
    """Return each text or list of token ids in `inputs`, the value of the field `param`."""
    if isinstance(inputs, str):
        return [inputs]
    types = set(map(type, inputs))
    if types == {int}:
        return [cast(list[int], inputs)]
    if len(types) > 1:
        raise FieldError(param, f"The elements of {param} must all be texts, token ids or lists of token ids.")
    if len(inputs) > _MAX_INPUTS:
        raise FieldError(param, f"{param} may have at most {_MAX_INPUTS} elements, got {len(inputs)}.")
    return cast(list[str | list[int]], inputs)
