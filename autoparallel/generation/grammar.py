"""Restricts generated text to a JSON schema, through llguidance."""

from collections.abc import Collection, Mapping
from typing import Any

import llguidance
import tokenizers

from autoparallel.errors import InputError


class Grammar:
    """The state of one sequence in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def compute_mask(self) -> bytes:
        """Return a bit for each token, in little-endian order, that says whether the token may come next."""
        return self._matcher.compute_bitmask()

    def consume_token(self, token_id: int) -> str:
        """Advance by `token_id`. Return an error message, which is empty on success."""
        self._matcher.consume_token(token_id)
        return self._matcher.get_error()


class GrammarCompiler:
    def __init__(self, tokenizer: tokenizers.Tokenizer, vocabulary_size: int, end_token_ids: Collection[int]) -> None:
        if not end_token_ids:  # llguidance would use token 0, whose text would then be appended to the JSON
            raise InputError("response_format needs an eos_token_id in the model's config.json, and there is none.")
        size = max(vocabulary_size, tokenizer.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_str(), size, sorted(end_token_ids))
        except ValueError as error:
            raise InputError(f"response_format does not support the model's tokenizer: {error}") from None

    def compile_schema(self, schema: Mapping[str, Any]) -> Grammar:
        # With free whitespace, a model can emit spaces until it reaches max_tokens.
        try:
            source = llguidance.LLMatcher.grammar_from_json_schema(
                dict(schema), {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except ValueError as error:
            raise InputError(f"response_format has an unsupported schema: {error}") from None
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0)
        if matcher.is_error():
            raise InputError(f"response_format has an unsupported schema: {matcher.get_error()}")
        return Grammar(matcher)
