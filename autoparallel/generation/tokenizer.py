"""A model's tokenizer and chat template, from the files that `partition` copied beside it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from autoparallel.errors import InputError
from autoparallel.generation.chat_template import ChatTemplate, read_chat_template
from autoparallel.generation.special_tokens import SpecialTokenEscaper, check_unicode

FILE_NAME = "tokenizer.json"


class Tokenizer:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            self.backend = tokenizers.Tokenizer.from_str((directory / FILE_NAME).read_text("utf-8-sig"))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"Cannot read {directory / FILE_NAME}: {error}.") from None
        self.backend.no_truncation()
        self.backend.no_padding()

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return read_chat_template(self._directory)

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        # Unlike `encode`, this releases the GIL, so a long text does not stall the running sequences.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], tools: Collection[Any] | None = None) -> list[int]:
        """Return the prompt for the assistant's next message. Its special tokens come only from the template."""
        if self.chat_template is None:
            raise InputError(f"The model in {self._directory} has no chat template.\nGive the prompt as text.")
        try:
            escaped_messages, escaped_tools = self._escaper.escape_strings([list(messages), tools and list(tools)])
        except RecursionError:
            raise InputError("The messages or tools are nested too deeply.") from None
        prompt = self.chat_template.render(escaped_messages, escaped_tools)
        if self._escaper.has_aliases(prompt):
            return self._escaper.encode_prompt(prompt)
        return self.encode_text(prompt, add_special_tokens=False)

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self.backend)
