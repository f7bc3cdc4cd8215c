import numpy as np
import pytest

import autoparallel as ap
from autoparallel.runtime.protocol.messages import SamplingRule
from autoparallel.runtime.worker.decoding.sampling import Sampler

VOCABULARY_SIZE = 1500


def sample_on_ranks(logits, rules, rank_count):
    shards = np.array_split(np.arange(logits.shape[1]), rank_count)

    def sample(world):
        shard = shards[world.rank]
        return Sampler(world, int(shard[0]) if shard.size else 0, logits.shape[1]).sample(logits[:, shard], rules)

    first, *others = ap.ProcessGroup.on_threads(rank_count, sample)
    assert all(tokens == first for tokens in others)
    return first


def choose_from_all_logits(logits, rule):
    order = np.argsort(-logits, kind="stable")[: rule.top_k or None]
    probabilities = np.exp((logits[order] - logits.max()).astype(float) / rule.temperature)
    probabilities /= probabilities.sum()
    nucleus = probabilities[np.cumsum(probabilities) - probabilities < rule.top_p]
    return order[np.argmax(np.cumsum(nucleus) / nucleus.sum() >= rule.quantile)]


@pytest.mark.parametrize("rank_count", [1, 3])
def test_tokens_match_sampling_from_the_entire_vocabulary(rank_count):
    rng = np.random.default_rng(rank_count)
    logits = (rng.standard_normal((150, VOCABULARY_SIZE)) * 3).astype(np.float32)
    rules = [
        SamplingRule(
            rng.choice([0.2, 1, 5]), rng.choice([1, 0.9, 0.01]), int(rng.choice([0, 1, 40, 9999])), rng.random()
        )
        for _ in logits
    ]
    tokens = sample_on_ranks(logits, rules, rank_count)
    assert [token.token_id for token in tokens] == list(map(choose_from_all_logits, logits, rules))


def test_greedy_choice_takes_the_first_of_equal_logits_with_an_empty_shard():
    (token,) = sample_on_ranks(np.float32([[0, 2, 2]]), [SamplingRule()], 4)
    assert token.token_id == 1


def test_biases_mask_and_logprobs_use_global_token_ids():
    allowed = np.packbits([0, 1, 0, 1, 1, 0], bitorder="little").tobytes()
    rule = SamplingRule(biased_tokens=[4], biases=[2.5], allowed_tokens=allowed, top_logprob_count=5)
    (token,) = sample_on_ranks(np.float32([[9, 1, 9, 2, 0, 9]]), [rule], 2)
    expected = np.array([2.5, 2, 1]) - np.logaddexp.reduce([2.5, 2, 1])
    assert [token_id for token_id, _ in token.top_logprobs] == [4, 3, 1]
    np.testing.assert_allclose([logprob for _, logprob in token.top_logprobs], expected, rtol=1e-6)
    assert (token.token_id, token.logprob) == token.top_logprobs[0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_row_without_a_finite_maximum_gets_no_token(temperature):
    logits = np.float32([[0, 1, np.nan, 0], [-np.inf] * 4, [0, np.inf, 0, 0], [-np.inf, -np.inf, -np.inf, 0]])
    tokens = sample_on_ranks(logits, [SamplingRule(temperature, quantile=0.99)] * 4, 2)
    assert [token and token.token_id for token in tokens] == [None, None, None, 3]
