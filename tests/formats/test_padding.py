"""Each row of a padded batch gets the same result as on its own, although GroupQueryAttention takes no mask."""

import json

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import InputError
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model
from tests.support.ragged_decoder import TIES, build_empty_state, build_ragged_decoder, compute_row_logits, pad_batch

MODEL = build_ragged_decoder()
ROWS = [[5, 6, 7, 8, 9], [3, 4], [11, 2, 13]]


@pytest.fixture(scope="module", params=["tp=2", "dp=2"])
def session(request, tmp_path_factory):
    ap.partition(MODEL, request.param).save(output_directory := tmp_path_factory.mktemp("ragged"))
    with ap.Session(output_directory, max_batch=8) as session:
        yield session


def prefill(session, rows, side="right", model=MODEL):
    state = session.tie(TIES)
    state.run(["logits"], pad_batch(rows, side) | build_empty_state(model, len(rows)))
    return state


def assert_decodes(state, rows, mask, model=MODEL):
    """Feed the last token of each of `rows`, and compare the logits with the reference."""
    (logits,) = state.run(["logits"], {"input_ids": [row[-1:] for row in rows], "attention_mask": mask})
    assert_same(logits[:, 0], np.array([compute_row_logits(model, row)[-1] for row in rows]))


def append_token(rows, token):
    return [[*row, token] for row in rows]


@pytest.mark.parametrize("side", ["left", "right"])
def test_last_position_is_the_last_token_of_each_row(session, side):
    feeds = pad_batch(ROWS, side) | build_empty_state(MODEL, len(ROWS))
    expected = np.array([compute_row_logits(MODEL, row)[-1:] for row in ROWS])
    futures = [session.run_async(["logits"], feeds, last_position=["logits"]) for _ in range(3)]
    for future in futures:
        assert_same(future.result(), [expected])
    assert_same(session.run(None, feeds, last_position=["logits"])[0], expected)
    assert_same(session.tie(TIES).run(None, feeds, last_position=["logits"]), [expected])


def test_plain_run_matches_onnx_runtime_and_warns_of_left_padding(session):
    feeds = pad_batch(ROWS, "left") | build_empty_state(MODEL, len(ROWS))
    with pytest.warns(UserWarning, match="only right padding"):
        (logits,) = session.run(["logits"], feeds)
    is_defined = np.flip(feeds["attention_mask"], 1) == 1
    assert_same(logits[is_defined], run_reference_model(MODEL, feeds)["logits"][is_defined])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompt_is_continued(session, side):
    state, feeds = session.tie(TIES), pad_batch(ROWS, side)
    (logits,) = state.run(["logits"], feeds | build_empty_state(MODEL, len(ROWS)))
    for row, row_logits, row_mask in zip(ROWS, logits, feeds["attention_mask"]):
        assert_same(row_logits[row_mask == 1], compute_row_logits(MODEL, row))
    assert_decodes(state, append_token(ROWS, 1), np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1))


@pytest.mark.parametrize("side", ["left", "right"])
def test_join_select_and_truncate(session, side):
    state, rows = session.tie(TIES), append_token(ROWS, 1)
    for row in ROWS:
        state.join(prefill(session, [row]), pad=side)
    assert_decodes(state, rows, pad_batch(rows, side)["attention_mask"])
    state.select([2, 1])
    state.truncate(6 if side == "left" else 4, start=2 if side == "left" else 0)
    assert state.shapes["past_key_values.0.key"] == (2, 2, 4, 16)
    rows = append_token([rows[2], rows[1]], 7)
    assert_decodes(state, rows, pad_batch(rows, side)["attention_mask"])


def test_truncate_rolls_back_tokens_and_rejects_shifting_positions(session):
    state = prefill(session, ROWS, "left")
    with pytest.raises(InputError, match="start=1 would drop tokens"):
        state.truncate(5, start=1)
    state.truncate(4)
    rows = append_token([row[:-1] for row in ROWS], 1)
    assert_decodes(state, rows, pad_batch(rows, "left")["attention_mask"])


def test_masked_new_token_leaves_its_row_unchanged(session):
    state = prefill(session, [[5, 6], [3, 4]])
    state.run(["logits"], {"input_ids": [[7], [0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]})
    with pytest.raises(InputError, match="cannot hide a token"):
        state.run(["logits"], {"input_ids": [[1], [1]], "attention_mask": [[0, 1, 1, 1], [1, 1, 0, 1]]})
    assert_decodes(state, [[5, 6, 7, 1], [3, 4, 1]], [[1, 1, 1, 1], [1, 1, 0, 1]])


def test_left_padding_is_rejected_for_an_earlier_manifest(tmp_path):
    ap.partition(MODEL, "1").save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["ragged_attention"], manifest["description"]["initializer_names"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with ap.Session(tmp_path) as session:
        state = prefill(session, ROWS[:1])
        with pytest.raises(InputError, match="Partition the model again"):
            state.join(prefill(session, ROWS[1:2]), pad="left")
        with pytest.raises(InputError, match="Partition the model again"):
            state.truncate(4, start=1)
        state.truncate(3)
        assert_decodes(state, [[*ROWS[0][:3], 1]], [[1, 1, 1, 1]])


def test_last_position_with_lengths_as_an_input(tmp_path):
    model = parse_test_model("""(float[B,S,16] x, int32[B] last_index, int32 total,
        float[B,1,P,16] past_k, float[B,1,P,16] past_v)
        => (float[B,S,16] y, float[B,1,T,16] next_k, float[B,1,T,16] next_v) {
        y, next_k, next_v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            x, x, x, past_k, past_v, last_index, total) }""")
    ap.partition(model, "1").save(tmp_path)
    feeds = make_random_feeds(model, B=2, S=4, P=0, last_index=[1, 3], total=4)
    with ap.Session(tmp_path) as session:
        (last,) = session.run(["y"], feeds, last_position=["y"])
    assert_same(last[:, 0], run_reference_model(model, feeds)["y"][[0, 1], [1, 3]])


def test_padding_cannot_enter_a_recurrent_state(tmp_path):
    model = build_ragged_decoder(has_recurrent_state=True)
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        with pytest.raises(InputError, match=r"would enter the state 'past_key_values\.sum'"):
            prefill(session, ROWS, model=model)
        state = prefill(session, ROWS[:1], model=model)
        state.join(prefill(session, ROWS[1:2], model=model), pad="left")
        state.select([1])
        state.truncate(5, start=3)
        with pytest.raises(InputError, match="no token can be removed"):
            state.truncate(1)
        assert_decodes(state, [[3, 4, 1]], [[1, 1, 1]], model)


def test_left_padded_prompt_is_fed_one_token_at_a_time(session):
    state, feeds = session.tie(TIES), pad_batch(ROWS, "left")
    input_ids, mask = feeds["input_ids"], feeds["attention_mask"]
    for index in range(4):
        step_feeds = {"input_ids": input_ids[:, index : index + 1], "attention_mask": mask[:, : index + 1]}
        state.run(["logits"], step_feeds | ({} if index else build_empty_state(MODEL, len(ROWS))))
    assert_decodes(state, ROWS, mask)


@pytest.mark.parametrize(("has_uniform_lengths", "attributes"), [(True, "do_rotary=0"), (False, "do_rotary=1")])
def test_join_and_truncate_with_a_bias_from_the_mask(tmp_path, has_uniform_lengths, attributes):
    model = build_ragged_decoder(has_bias=True, has_uniform_lengths=has_uniform_lengths, attributes=attributes)
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        state, rows = session.tie(TIES), append_token(ROWS, 1)
        for row in ROWS:
            state.join(prefill(session, [row], model=model), pad="left")
        assert_decodes(state, rows, pad_batch(rows, "left")["attention_mask"], model)
        state.select([2, 1])
        state.truncate(6, start=2)
        rows = append_token([rows[2], rows[1]], 7)
        assert_decodes(state, rows, pad_batch(rows, "left")["attention_mask"], model)


def test_join_is_rejected_if_positions_follow_from_a_uniform_length(tmp_path):
    model = build_ragged_decoder(has_bias=True, has_uniform_lengths=True)
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session, pytest.raises(InputError, match="equal length"):
        prefill(session, ROWS[:1], model=model).join(prefill(session, ROWS[1:2], model=model), pad="left")


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_prompt_with_a_sliding_cache(tmp_path, side):
    reference = build_ragged_decoder(attributes="do_rotary=1, local_window_size=6")
    model = build_ragged_decoder(attributes="do_rotary=1, local_window_size=6, sliding_window_cache=1")
    ap.partition(model, "1").save(tmp_path)
    with ap.Session(tmp_path) as session:
        state, feeds, rows = session.tie(TIES), pad_batch(ROWS, side), ROWS
        (logits,) = state.run(["logits"], feeds | build_empty_state(model, 3, capacity=6), last_position=["logits"])
        assert_same(logits, np.array([compute_row_logits(reference, row)[-1:] for row in rows]))
        for count in range(1, 7):
            rows = append_token(rows, count)
            mask = np.pad(feeds["attention_mask"], ((0, 0), (0, count)), constant_values=1)
            assert_decodes(state, rows, mask, reference)
