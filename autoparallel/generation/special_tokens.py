"""Keeps a special token's text in a chat message from being encoded as that token.

Each special token has an alias, which no message can contain because it is random. Tokens and aliases are swapped once
in the messages, and again in the rendered prompt. The messages then have their original text, and the template's tokens
have become aliases, which a copy of the tokenizer matches instead of the special tokens.
"""

import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import tokenizers

from autoparallel.errors import InputError


def check_unicode(text: str) -> None:
    """Raise InputError if `text` has a lone surrogate, which `tokenizers` rejects with an unspecific TypeError."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid Unicode: {error.reason} at index {error.start}.") from None


class SpecialTokenEscaper:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._tokens = {id_: token for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        self._delimiter = str(secrets.randbits(128))  # digits are unchanged by JSON escapes and case conversion
        self._aliases = {id_: f"{self._delimiter}:{id_}:{self._delimiter}" for id_ in self._tokens}
        aliases_by_text = {self._tokens[id_].content: alias for id_, alias in self._aliases.items()}
        self._replacements = aliases_by_text | {alias: text for text, alias in aliases_by_text.items()}
        self._first_characters = {text[0] for text in aliases_by_text}
        # Unlike a regular expression with thousands of alternatives, this searches in linear time without the GIL.
        self._matcher = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._matcher.add_tokens(list(self._replacements))

    def escape_strings(self, value: Any) -> Any:
        """Return a copy of the JSON-like `value` with an alias for each special token in its strings and keys."""
        match value:
            case str():
                check_unicode(value)
                return value if self._first_characters.isdisjoint(value) else self._swap_aliases(value)
            case Mapping():
                return {self.escape_strings(key): self.escape_strings(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(self.escape_strings, value))
        return value

    def has_aliases(self, prompt: str) -> bool:
        return self._delimiter in prompt

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the token ids of `prompt`, which was rendered from the result of `escape_strings`."""
        text, (backend, original_ids) = self._swap_aliases(prompt), self._alias_backend
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
        for token_id in self._tokens.keys() & encoding.ids:  # a Unigram model has them in its own vocabulary too
            if (content := self._tokens[token_id].content) in text:
                raise InputError(
                    f"A message contains {content!r}, which the tokenizer can encode only as a special token."
                )
        return [original_ids.get(token_id, token_id) for token_id in encoding.ids]

    def _swap_aliases(self, text: str) -> str:
        (encoding,) = self._matcher.encode_batch([text])
        parts = (text[start:end] for start, end in encoding.offsets)
        return "".join(self._replacements.get(part, part) for part in parts)

    @cached_property
    def _alias_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy of the tokenizer, and the id of the special token for the id of each alias in that copy."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True  # as ordinary text
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[id_], **{flag: getattr(token, flag) for flag in flags})
                for id_, token in self._tokens.items()
            ]
        )
        return backend, {backend.token_to_id(alias): id_ for id_, alias in self._aliases.items()}
