"""The arguments that control how tokens are chosen, under the names of OpenAI's API."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from autoparallel.errors import InputError, suggest_name

type _Penalty = Annotated[float, Meta(ge=-2, le=2)]
type _StopString = Annotated[str, Meta(min_length=1, max_length=1024)]


class JsonSchema(Struct, frozen=True):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given if and only if type is 'json_schema'")


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The keyword arguments of `Engine.generate` and `Engine.stream`. None selects an argument's default.

    Attributes:
        max_tokens: The maximum number of tokens to generate. By default, only the engine's `max_length` limits it.
        temperature: Divides the logits. 0 always chooses the most likely token. The default is 1.
        top_p: Keeps only the most likely tokens that together have this probability. It applies after `top_k`.
        top_k: Keeps only this many of the most likely tokens. 0 and -1 keep all.
        seed: Makes the random choices repeatable, whatever other requests run at the same time.
        presence_penalty: Is subtracted from the logit of each token that has been generated.
        frequency_penalty: Is subtracted from a token's logit once for each time that it has been generated.
        logit_bias: Maps token ids to values from -100 to 100 that are added to their logits.
        stop: A string, or a list of up to 64, at which the text ends. It is not included in the text.
        logprobs: Whether to return log probabilities. They include biases and penalties, but not the temperature.
        top_logprobs: The number of most likely tokens to return with `logprobs`, at most 20.
        response_format: `{"type": "json_object"}`, or `{"type": "json_schema", "json_schema": {"schema": ...}}`.
    """

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = 0
    seed: int | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=64)] = []
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    response_format: ResponseFormat | None = None

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs requires logprobs to be true")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def json_schema(self) -> Mapping[str, Any] | None:
        """The schema that the text must follow, if any."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        return self.response_format.json_schema.schema if self.response_format.json_schema else {"type": "object"}


def parse_sampling_params(arguments: Mapping[str, Any]) -> SamplingParams:
    """Validate `arguments`. Raise InputError for an unknown name or an invalid value."""
    for name in arguments.keys() - set(names := SamplingParams.__struct_fields__):
        raise InputError(f"There is no sampling argument '{name}'. {suggest_name(name, names)}")
    fields = {name: value for name, value in arguments.items() if value is not None}
    try:
        # Without `builtin_types`, bytes would become a string in base64.
        plain_fields = msgspec.to_builtins(
            fields, str_keys=True, builtin_types=(bytes, bytearray), enc_hook=_convert_scalar
        )
        return msgspec.convert(plain_fields, SamplingParams, str_keys=True)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"Invalid sampling argument: {error}.") from None


def _convert_scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError(f"a value of type {type(value).__name__} is not supported")
    return value.item()
