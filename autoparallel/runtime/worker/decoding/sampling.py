"""Chooses tokens from logits whose vocabulary is split over ranks.

The ranks exchange only their most likely tokens, and the total probability of their shard. If those candidates do not
determine the choice, they exchange more. All ranks compute on the same candidates, so they choose the same token.
"""

import math
from collections.abc import Sequence

import numpy as np

from autoparallel.formats.values import Array
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import SampledToken, SamplingRule

_INITIAL_CANDIDATES = 64
_CANDIDATE_GROWTH = 16


class Sampler:
    """All members of `group` must make the same calls. This rank's shard of the vocabulary starts at `offset`."""

    def __init__(self, group: ProcessGroup, offset: int, vocabulary_size: int) -> None:
        self._group, self._offset, self._vocabulary_size = group, offset, vocabulary_size

    def sample(self, logits: Sequence[Array], rules: Sequence[SamplingRule]) -> list[SampledToken | None]:
        """Return a token for each of `rules` and its local `logits`, or None if the best logit is not finite."""
        scores = list(map(self._apply_constraints, logits, rules))
        normalizers = list(map(_compute_log_normalizers, scores, rules))
        counts = {index: _count_initial_candidates(rule) for index, rule in enumerate(rules)}
        tokens: list[SampledToken | None] = [None] * len(rules)
        while counts:
            counts = {index: min(count, self._vocabulary_size) for index, count in counts.items()}
            records = [self._build_record(scores[index], normalizers[index], count) for index, count in counts.items()]
            gathered, start = self._all_gather(np.concatenate(records)), 0
            for (index, count), record in zip(list(counts.items()), records):
                candidates = _Candidates(gathered[:, start : start + len(record)], count)
                start += len(record)
                if candidates.are_valid:
                    choice = candidates.choose(rules[index], is_complete=count == self._vocabulary_size)
                    if choice is None:
                        counts[index] *= _CANDIDATE_GROWTH
                        continue
                    tokens[index] = candidates.build_token(choice, rules[index])
                del counts[index]
        return tokens

    def _apply_constraints(self, logits: Array, rule: SamplingRule) -> Array:
        scores, start = logits.astype(np.float32), self._offset
        if rule.biased_tokens:
            indices = np.array(rule.biased_tokens) - start
            is_local = (indices >= 0) & (indices < len(scores))
            scores[indices[is_local]] += np.array(rule.biases, np.float32)[is_local]
        if rule.allowed_tokens is not None:
            bits = np.frombuffer(rule.allowed_tokens, np.uint8)
            scores[np.unpackbits(bits, count=start + len(scores), bitorder="little")[start:] == 0] = -np.inf
        return scores

    def _build_record(self, scores: Array, normalizers: tuple[float, float], count: int) -> Array:
        """Return the two `normalizers`, the `count` best of `scores`, and their token ids. Missing ones are -inf."""
        if count >= len(scores):
            best = np.arange(len(scores))
        else:  # both treat NaN as the largest value
            best = scores.argmax(keepdims=True) if count == 1 else np.argpartition(scores, -count)[-count:]
        record = np.full(2 + 2 * count, -np.inf)
        record[:2] = normalizers
        record[2:].reshape(2, count)[:, : len(best)] = scores[best], best + self._offset
        return record

    def _all_gather(self, vector: Array) -> Array:
        size = self._group.size
        return vector[None] if size == 1 else self._group.all_gather(vector[None], sizes=[1] * size).wait()


class _Candidates:
    """The `count` most likely tokens of all ranks, in descending order. `records` has one row per rank."""

    def __init__(self, records: Array, count: int) -> None:
        scores, token_ids = records[:, 2 : 2 + count].ravel(), records[:, 2 + count :].ravel()
        order = np.lexsort((token_ids, -scores))[:count]
        self._scores, self._token_ids, self._normalizers = scores[order], token_ids[order], records[:, :2]
        self.are_valid = math.isfinite(scores.max())

    def choose(self, rule: SamplingRule, is_complete: bool) -> int | None:
        """Return the index of the chosen token, or None if that needs more than these candidates."""
        if rule.temperature == 0:
            return 0
        scaled = self._scores[: rule.top_k or None] / rule.temperature
        is_complete |= rule.top_k > 0 or scaled[-1] == -np.inf
        normalizer = np.logaddexp.reduce(scaled if is_complete else self._normalizers[:, 1])
        cumulative = np.cumsum(np.exp(scaled - normalizer))
        mass = cumulative[-1] if is_complete else 1.0
        if rule.top_p < 1:
            last_index = int(np.searchsorted(cumulative, rule.top_p * mass))
            if last_index == len(cumulative):
                return None
            mass = cumulative[last_index]
        index = int(np.searchsorted(cumulative, rule.quantile * mass))
        return index if index < len(cumulative) else None

    def build_token(self, index: int, rule: SamplingRule) -> SampledToken:
        if rule.top_logprob_count is None:
            return SampledToken(int(self._token_ids[index]))
        logprobs = self._scores - np.logaddexp.reduce(self._normalizers[:, 0])
        alternatives = zip(self._token_ids[: rule.top_logprob_count], logprobs)
        top_logprobs = [(int(token_id), float(logprob)) for token_id, logprob in alternatives if logprob > -np.inf]
        return SampledToken(int(self._token_ids[index]), float(logprobs[index]), top_logprobs)


def _count_initial_candidates(rule: SamplingRule) -> int:
    count = 1 if rule.temperature == 0 else rule.top_k or _INITIAL_CANDIDATES
    return max(count, rule.top_logprob_count or 0)


def _compute_log_normalizers(scores: Array, rule: SamplingRule) -> tuple[float, float]:
    """Return the log-sum-exp of `scores` at temperature 1 and at the rule's temperature, each only if it is needed."""
    return (
        0 if rule.top_logprob_count is None else _compute_logsumexp(scores, 1),
        0 if rule.temperature == 0 or rule.top_k else _compute_logsumexp(scores, rule.temperature),
    )


def _compute_logsumexp(scores: Array, temperature: float) -> float:
    maximum = float(scores.max(initial=-np.inf))
    if not math.isfinite(maximum):
        return maximum
    with np.errstate(over="ignore"):  # a banned token's score may overflow to -inf
        return maximum / temperature + math.log(np.exp((scores - maximum) / temperature).sum(dtype=np.float64))
