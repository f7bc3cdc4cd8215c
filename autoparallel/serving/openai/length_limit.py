"""Refuses inputs that are too long for a model, without tokenizing a text that cannot fit."""

from typing import TYPE_CHECKING

from autoparallel.serving.openai.errors import FieldError

if TYPE_CHECKING:
    from autoparallel.generation.tokenizer import Tokenizer

_MIN_CHARACTERS_PER_TOKEN = 16  # a tokenizer may drop whitespace, or have one token for any unknown word


class LengthLimit:
    """An input has 1 to `max_token_count` tokens. In each method, `param` is the name of the request's field."""

    def __init__(self, tokenizer: Tokenizer, max_token_count: int) -> None:
        self._max_token_count = max_token_count
        characters_per_token = max(_MIN_CHARACTERS_PER_TOKEN, *map(len, tokenizer.backend.get_vocab()))
        self._max_character_count = max_token_count * characters_per_token

    def check_character_count(self, character_count: int, param: str) -> None:
        if character_count > self._max_character_count:
            raise self._build_error(param, f"{character_count} characters")

    def check_token_count(self, token_count: int, param: str) -> None:
        if token_count > self._max_token_count:
            raise self._build_error(param, str(token_count))
        if not token_count:
            raise FieldError(param, f"{param} must have at least 1 token.")

    def _build_error(self, param: str, length: str) -> FieldError:
        message = f"{param} may have at most {self._max_token_count} tokens, got {length}."
        return FieldError(param, message, "context_length_exceeded")
