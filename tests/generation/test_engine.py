import asyncio
import gc
import json
import os
import queue
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError, MemoryLimitError
from autoparallel.generation.model_config import read_model_config
from examples import transformer
from tests.support.graphs import parse_test_model
from tests.support.language_models import ReferenceDecoder, build_language_model
from tests.support.ragged_decoder import VOCABULARY_SIZE, build_empty_state, build_ragged_decoder

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(VOCABULARY_SIZE, size=length).tolist() for length in (1, 5, 30, 17, 3, 9)]
PROMPTS += [[*PROMPTS[2][:20], 1, 2], PROMPTS[2], [1, 2, 3] * 5]


def build_case(name):
    if name == "dense":
        return build_language_model(), ReferenceDecoder(build_language_model())
    options = {
        "ragged": {},
        "hybrid": {"has_recurrent_state": True},
        "uniform": {"has_bias": True, "has_uniform_lengths": True},
    }
    model = build_ragged_decoder(**options[name])
    return model, ReferenceDecoder(model, build_empty_state(model, 1))


def generate_concurrently(engine, **sampling):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(
            pool.map(lambda prompt: engine.generate(prompt, max_tokens=9 + len(prompt) % 13, **sampling), PROMPTS)
        )


@pytest.mark.parametrize(
    ("name", "mesh", "executor"),
    [
        ("dense", "2x2", "native"),
        ("dense", "pp=2", "native"),
        ("ragged", "2x2", "native"),
        ("ragged", "pp=2", "segments"),
        ("hybrid", "2", "native"),
        ("uniform", "1", "native"),
    ],
)
def test_concurrent_requests_get_the_greedy_tokens_of_the_unsplit_model(name, mesh, executor, tmp_path):
    model, reference = build_case(name)
    ap.partition(model, mesh, ties={"present.*": "past_key_values.*"}).save(tmp_path)
    with ap.Engine(tmp_path, max_sequences=6, max_length=64, executor=executor) as engine:
        completions = generate_concurrently(engine, temperature=0)
        first_turn = engine.generate(prompt := [7, 7, 5, 3], max_tokens=5, temperature=0)
        second_turn = engine.generate(prompt := [*prompt, *first_turn.token_ids, 4], max_tokens=5, temperature=0)
    for request, completion in [*zip(PROMPTS, completions), (prompt, second_turn)]:
        assert completion.token_ids == reference.generate_greedy(request, len(completion.token_ids))
        assert (completion.finish_reason, completion.text) == ("length", "")
    assert second_turn.cached_token_count == 8


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ragged")
    ap.partition(build_ragged_decoder(), "2").save(directory)
    with ap.Engine(directory, max_sequences=3, max_length=60) as engine:
        yield engine


def test_seeded_request_does_not_depend_on_other_requests(engine):
    sampling = {"temperature": 3, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5}
    completions = generate_concurrently(engine, **sampling)
    for prompt, completion in zip(PROMPTS, completions):
        assert (
            engine.generate(prompt, max_tokens=len(completion.token_ids), **sampling).token_ids == completion.token_ids
        )
    assert generate_concurrently(engine, **sampling | {"seed": 6})[0].token_ids != completions[0].token_ids


def test_penalties_biases_and_logprobs_match_the_reference(engine):
    _, reference = build_case("ragged")
    prompt, options = [1, 2, 3] * 3, {"presence_penalty": 0.3, "frequency_penalty": 0.2, "logit_bias": {"3": 1.5}}
    completion = engine.generate(prompt, max_tokens=30, temperature=0, logprobs=True, top_logprobs=2, **options)
    for index, token_id in enumerate(completion.token_ids):
        counts = np.bincount(np.array(completion.token_ids[:index], int), minlength=VOCABULARY_SIZE)
        logits = reference.compute_logits(prompt + completion.token_ids[:index]) - 0.2 * counts - 0.3 * (counts > 0)
        logits[3] += 1.5
        assert list(completion.top_logprobs[index]) == np.argsort(-logits)[:2].tolist()
        assert completion.logprobs[index] == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-4)
        assert token_id == logits.argmax()


def test_sequence_ends_at_max_length(engine):
    completion = engine.generate([1] * 57)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


def test_closed_streams_free_their_slots(engine):
    for _ in range(2 * engine.max_sequences):
        stream = engine.stream([1, 2])
        next(stream)
        stream.close()
    engine.generate([3], max_tokens=2)
    assert engine.status.waiting_count == 0


@pytest.mark.parametrize("error_type", [ValueError, asyncio.CancelledError])
def test_listener_that_raises_cancels_only_its_request(engine, error_type, caplog):
    events, failing_events, submitted = queue.SimpleQueue(), [], []

    def raise_error(event):
        failing_events.append(event)
        raise error_type

    def submit_failing_request(event):
        if not submitted:
            submitted.append(engine.submit([2], raise_error))
        events.put(event)

    engine.submit([1], submit_failing_request, max_tokens=9)
    assert [events.get(timeout=60).finish_reason for _ in range(9)] == [*[None] * 8, "length"]
    assert len(failing_events) == 1
    assert "its listener raised" in caplog.text


def test_forked_process_gets_an_error(engine, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(InputError, match="forked process"):
        engine.generate([1])


def test_listener_can_close_the_engine(tmp_path):
    ap.partition(build_ragged_decoder(), "1").save(tmp_path)
    engine, is_closed = ap.Engine(tmp_path, max_length=60), threading.Event()

    def close_engine(_):
        engine.close()
        is_closed.set()

    engine.submit([1], close_engine, max_tokens=1)
    assert is_closed.wait(60)
    assert not engine.session.executor.is_running


def test_unreferenced_engine_finishes_its_requests_and_releases_the_workers(tmp_path):
    ap.partition(build_ragged_decoder(), "1").save(tmp_path)
    events, other_threads = queue.SimpleQueue(), set(threading.enumerate())
    engine = ap.Engine(tmp_path, max_sequences=1, max_length=60)
    threads, executor = set(threading.enumerate()) - other_threads, weakref.ref(engine.session.executor)
    for _ in range(2):
        engine.submit([1], events.put, max_tokens=5)
    del engine
    assert [events.get(timeout=60).finish_reason for _ in range(10)].count("length") == 2
    for thread in threads:
        thread.join(60)
    gc.collect()
    assert executor() is None


def test_requests_continue_after_a_worker_is_killed(engine):
    expected = [engine.generate(prompt, max_tokens=25, seed=1).token_ids for prompt in PROMPTS[:2]]
    restart_count, token_ids = engine.session.executor.restart_count, []

    def kill_after_five_tokens(chunk):
        token_ids.extend(chunk.token_ids)
        if len(token_ids) == 5:
            os.kill(engine.session.executor.pids[0], signal.SIGKILL)

    engine.submit(PROMPTS[0], kill_after_five_tokens, max_tokens=25, seed=1)
    assert engine.generate(PROMPTS[1], max_tokens=25, seed=1).token_ids == expected[1]
    engine.generate([1], max_tokens=40)
    assert token_ids == expected[0]
    assert engine.session.executor.restart_count == restart_count + 1


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([], {}, "1 to 59 tokens, got 0"),
        ([1] * 60, {}, "1 to 59 tokens, got 60"),
        ([1, VOCABULARY_SIZE], {}, "token id 24, outside the vocabulary"),
        ([[1, 2]], {}, "flat list of token ids"),
        (b"\x01", {}, "flat list of token ids"),
        ([1], {"stop": b"."}, "got `bytes`"),
        ([1], {"top_k": 10**30}, "top_k"),
        ([1], {"seed": object()}, "type object is not supported"),
        ("text", {}, "has no tokenizer.json"),
        ([1], {"stop": "."}, "has no tokenizer.json"),
        ([1], {"temprature": 0}, "Did you mean 'temperature'"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"top_logprobs": 2}, "requires logprobs"),
        ([1], {"logit_bias": {99: 1}}, "logit_bias has the token id 99"),
    ],
)
def test_invalid_request_is_rejected(engine, prompt, sampling, message):
    with pytest.raises(InputError, match=message):
        engine.stream(prompt, **sampling)


def test_constant_input_is_required_and_reaches_the_model(tmp_path):
    model = parse_test_model(
        """(int64[B,S] input_ids, float[B,P,8] past, float[8] bias, float[8,8] w)
        => (float[B,S,8] logits, float[B,T,8] present) {
        x = Gather(w, input_ids)  present = Concat<axis=1>(past, x)  logits = Add(x, bias) }"""
    )
    ap.partition(model, "2", ties={"present": "past"}).save(tmp_path)
    with pytest.raises(InputError, match="also has the input 'bias'"):
        ap.Engine(tmp_path)
    with ap.Engine(tmp_path, inputs={"bias": np.eye(8, dtype=np.float32)[6] * 100}) as engine:
        assert engine.generate(np.array([1, 2]), max_tokens=2, temperature=np.float32(0)).token_ids == [6, 6]
    with pytest.raises(InputError, match="closed"):
        engine.generate([1])


def test_model_without_a_cache_is_rejected(tmp_path):
    ap.partition(transformer.build(layers=1, width=16), "1").save(tmp_path)
    with pytest.raises(InputError, match="has no KV cache"):
        ap.Engine(tmp_path)


def test_capacity_follows_from_the_memory_limit(tmp_path):
    dims = {"sequence_length": 1, "past_sequence_length": 1}
    ap.partition(build_language_model(), "1", memory_limit="4MiB", dims=dims).save(tmp_path)
    with pytest.raises(MemoryLimitError, match=r"8 sequence\(s\) with 512 tokens"):
        ap.Engine(tmp_path, max_sequences=8, max_length=512)
    with pytest.raises(InputError, match="context length 512, got 513"):
        ap.Engine(tmp_path, max_length=513)
    with ap.Engine(tmp_path) as engine:
        assert engine.max_length == 512
        assert 1 <= engine.max_sequences < 8


def test_context_length_ends_where_longrope_changes_its_frequencies(tmp_path):
    config = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_model_config(tmp_path).context_length == 4096
