"""The result of generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """Generated tokens: all of them from `Engine.generate`, or one in each chunk of `Engine.stream`.

    Attributes:
        token_ids: The tokens, including any that ended the sequence.
        text: Their text, without special tokens or a stop string. A chunk's text is delayed while it could end in the
            middle of a character or of a stop string. It is empty if the model has no tokenizer.
        finish_reason: "stop" after an end-of-sequence token or a stop string, and "length" at `max_tokens` or the
            engine's `max_length`. It is None in all chunks but the last.
        prompt_token_count: The length of the prompt.
        cached_token_count: How many tokens of the prompt were found in the cache.
        logprobs: If requested, the log probability of each token.
        top_logprobs: If `logprobs` are requested, the most likely token ids at each position, with theirs.
    """

    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None
    prompt_token_count: int
    cached_token_count: int
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)


def concatenate_chunks(chunks: Sequence[Completion]) -> Completion:
    return Completion(
        [token_id for chunk in chunks for token_id in chunk.token_ids],
        "".join(chunk.text for chunk in chunks),
        chunks[-1].finish_reason,
        chunks[-1].prompt_token_count,
        chunks[-1].cached_token_count,
        [logprob for chunk in chunks for logprob in chunk.logprobs],
        [alternatives for chunk in chunks for alternatives in chunk.top_logprobs],
    )
