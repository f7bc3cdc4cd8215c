"""Converts generated tokens to text one at a time, and finds stop strings in it."""

from collections.abc import Callable, Sequence

import tokenizers

_CONTEXT_LENGTH = 8  # a token's text, such as its leading space, depends on the tokens before it
_REPLACEMENT_CHARACTER = "\ufffd"  # what the bytes of an incomplete or invalid character decode to


class TextStream:
    """Text is released once it can no longer be part of an incomplete character or of one of `stop_strings`.

    The library's DecodeStream does not fit: it repeats a prompt that ends in an incomplete character, and with byte
    fallback it raises an error if an invalid byte follows a valid one.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str]) -> None:
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        self._context_ids = self._select_context(list(prompt[-_CONTEXT_LENGTH:]))
        self._pending_ids: list[int] = []  # their text is empty, or ends in an incomplete character
        self._pending_text = ""  # it may be the start of a stop string
        self.is_stopped = False

    def append_token(self, token_id: int) -> str:
        """Return the text that `token_id` releases. If it completes a stop string, set `is_stopped`."""
        self._pending_ids.append(token_id)
        new_text = self._decode_pending_ids()
        text = self._pending_text + new_text.rstrip(_REPLACEMENT_CHARACTER)
        if matches := [index for stop in self._stop_strings if (index := text.find(stop)) >= 0]:
            self._pending_ids, self._pending_text, self.is_stopped = [], "", True
            return text[: min(matches)]
        if not new_text or new_text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        self._context_ids = self._select_context((self._context_ids + self._pending_ids)[-_CONTEXT_LENGTH:])
        starts = (start for start in range(len(text)) if self._starts_stop_string(text[start:]))
        released_length = next(starts, len(text))
        self._pending_ids, self._pending_text = [], text[released_length:]
        return text[:released_length]

    def flush(self) -> str:
        """Return the text that has not been released, except for an incomplete character at its end."""
        return self._pending_text + self._decode_pending_ids().rstrip(_REPLACEMENT_CHARACTER)

    def _select_context(self, token_ids: list[int]) -> list[int]:
        """Return the shortest suffix of `token_ids` that decodes to complete characters, or else all of them."""
        for start in reversed(range(len(token_ids))):
            if (text := self._tokenizer.decode(token_ids[start:])) and _REPLACEMENT_CHARACTER not in text:
                return token_ids[start:]
        return token_ids

    def _decode_pending_ids(self) -> str:
        decode: Callable[[list[int]], str] = self._tokenizer.decode
        context, text = decode(self._context_ids), decode(self._context_ids + self._pending_ids)
        return text.removeprefix(context) if text.startswith(context) else decode(self._pending_ids)

    def _starts_stop_string(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop_strings)
