"""One request: its tokens so far, the rule for its next token, and the condition that ends it."""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.generation.completion import Completion, FinishReason
from autoparallel.generation.drafts import DraftProposer
from autoparallel.generation.sampling_params import SamplingParams
from autoparallel.runtime import messages

if TYPE_CHECKING:
    from autoparallel.generation.grammar import Grammar
    from autoparallel.generation.text_stream import TextStream

type Listener = Callable[[Completion | AutoParallelError], None]

_LOGGER = logging.getLogger(__name__)
_MIN_TEMPERATURE = 1e-5  # a lower one is greedy, since dividing by it could overflow


class Sequence:
    """`listener` receives a chunk for each token, or an error. The sequence ends at `max_length` tokens in total.

    Attributes:
        token_ids: The prompt and the generated tokens.
        is_finished: Whether the sequence has ended, has failed or was cancelled.
        cached_token_count: How many tokens of the prompt did not have to be computed.
        failure_count: How often the workers have failed since the last token.
    """

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        listener: Listener,
        max_length: int,
        end_token_ids: Collection[int] = (),
        text_stream: TextStream | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        self.token_ids, self._prompt_length = list(prompt), len(prompt)
        self._params, self._listener, self._end_token_ids = params, listener, end_token_ids
        self._max_length = min(max_length, len(prompt) + (params.max_tokens or max_length))
        self._text_stream, self._grammar = text_stream, grammar
        self._seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._token_counts = Counter[int]()
        self._proposer = DraftProposer(self.token_ids)
        self.is_finished, self.cached_token_count, self.failure_count = False, 0, 0

    @property
    def has_output(self) -> bool:
        return len(self.token_ids) > self._prompt_length

    def cancel(self) -> None:
        """End the sequence. Any thread may call this, and the sequence's slot is free from the next step on."""
        self.is_finished = True

    def fail(self, error: AutoParallelError) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._notify_listener(error)

    def propose_draft(self) -> list[int]:
        """Return a guess of the next tokens. There is none under a grammar, whose mask depends on each token."""
        return [] if self._grammar else self._proposer.propose(self._max_length - len(self.token_ids) - 1)

    def build_rules(self, draft: list[int]) -> list[messages.SamplingRule]:
        """Return the rule for the next token, and for the token after each prefix of `draft`."""
        return [self._build_rule(draft[:length]) for length in range(len(draft) + 1)]

    def accept_tokens(self, tokens: Iterable[messages.SampledToken | None], draft: list[int]) -> None:
        """Append the `tokens` that were chosen by `build_rules(draft)`, up to the first that differs from `draft`."""
        match_count = 0
        for token in tokens:
            if token is None:
                self.fail(AutoParallelError(f"The logits after {len(self.token_ids)} tokens have no finite maximum."))
            if token is None or self.is_finished:
                return
            self._append_token(token)
            if [token.token_id] != draft[match_count : match_count + 1]:
                break
            match_count += 1
        if draft:
            self._proposer.record_result(match_count)

    def _build_rule(self, draft: list[int]) -> messages.SamplingRule:
        params, biases = self._params, dict(self._params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token_id, count in (self._token_counts + Counter(draft)).items():
                biases[token_id] = biases.get(token_id, 0) - params.presence_penalty - count * params.frequency_penalty
        temperature = params.temperature if params.temperature >= _MIN_TEMPERATURE else 0
        # The random number depends only on the position, so neither drafts nor restarts change it.
        position = len(self.token_ids) + len(draft)
        return messages.SamplingRule(
            temperature=temperature,
            top_p=params.top_p,
            top_k=max(params.top_k, 0),
            quantile=np.random.default_rng([self._seed, position]).random() if temperature else 0,
            biased_tokens=list(biases),
            biases=list(biases.values()),
            allowed_tokens=self._grammar.compute_mask() if self._grammar else None,
            top_logprob_count=params.top_logprobs if params.logprobs else None,
        )

    def _append_token(self, token: messages.SampledToken) -> None:
        self.token_ids.append(token.token_id)
        self._token_counts[token.token_id] += 1
        self.failure_count = 0
        if self._grammar and (error := self._grammar.consume_token(token.token_id)):
            self.fail(AutoParallelError(f"The text cannot follow response_format: {error}"))
            return
        stream, is_end_token = self._text_stream, token.token_id in self._end_token_ids
        text = stream.append_token(token.token_id) if stream and not is_end_token else ""
        finish_reason: FinishReason | None = None
        if is_end_token or (stream and stream.is_stopped) or (self._grammar and self._grammar.is_complete):
            finish_reason = "stop"
        elif len(self.token_ids) == self._max_length:
            finish_reason = "length"
        if finish_reason:
            self.is_finished = True
            text += stream.flush() if stream else ""
        logprobs, top_logprobs = ([], []) if token.logprob is None else ([token.logprob], [dict(token.top_logprobs)])
        counts = self._prompt_length, self.cached_token_count
        self._notify_listener(Completion([token.token_id], text, finish_reason, *counts, logprobs, top_logprobs))

    def _notify_listener(self, event: Completion | AutoParallelError) -> None:
        try:
            self._listener(event)
        except BaseException:  # even CancelledError or SystemExit must not end the thread that other sequences share
            _LOGGER.exception("Cancelling a request, because its listener raised an exception")
            self.cancel()
