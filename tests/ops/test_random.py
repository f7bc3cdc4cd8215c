"""Replicas of a random tensor are equal, and its shards are independent."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.runtime import run_in_process
from tests.support.graphs import count_collectives, make_random_feeds, parse_test_model, partition_and_check

RANDOM_NODES = {
    "RandomUniform": "RandomUniform<shape=[4,2000] SEED>()",
    "RandomNormal": "RandomNormal<shape=[4,2000] SEED>()",
    "RandomUniformLike": "RandomUniformLike<dtype=1 SEED>(a)",
    "RandomNormalLike": "RandomNormalLike<dtype=1 SEED>(a)",
    "Bernoulli": "Bernoulli<dtype=1 SEED>(a)",
    "Multinomial": "Multinomial<sample_size=2000 SEED>(a)",
    "Dropout": "Dropout<SEED>(a, half, on)",
}
FEEDS = {"a": np.full((4, 2000), 0.5)}


def build_random_model(op_type, seeded):
    seed = "" if not seeded else "seed=7" if op_type == "Dropout" else "seed=7.0"
    node = RANDOM_NODES[op_type].replace(" SEED", seed and f", {seed}").replace("<SEED>", seed and f"<{seed}>")
    return parse_test_model(
        f"""(float[4,2000] a) => (float[4,2000] o) <float half = {{0.5}}, bool on = {{1}}>
        {{ r = {node}  o = Cast<to=1>(r) }}"""
    )


def assert_uncorrelated(rows):
    """Independent rows exceed a correlation of 0.15 with probability 1e-10."""
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.15


@pytest.mark.parametrize("op_type", RANDOM_NODES)
def test_shards_without_a_seed_are_independent(op_type, tmp_path):
    model = build_random_model(op_type, seeded=False)
    parts = ap.partition(model, "x=4", shardings={"a": "x,_", "r": "x,_"}, plan="propagate")
    parts.save(tmp_path)
    assert not count_collectives(parts)
    assert_uncorrelated(run_in_process(tmp_path, make_random_feeds(model, **FEEDS))["o"])


@pytest.mark.parametrize("op_type", RANDOM_NODES)
def test_seeded_op_matches_reference(op_type):
    assert not count_collectives(
        partition_and_check(build_random_model(op_type, seeded=True), "a=x,_ r=x,_", "x=3", [FEEDS])
    )


def test_generator_advances_on_rank_with_empty_shard():
    model = parse_test_model(
        """(float[B,3] a) => (float[2] o) <int64 trips = {2}> {
        last, o = Loop(trips, "", a) <body = step(int64 i, bool go, float[M,3] x) => (bool on, float[K,3] y, float s) {
            on = Identity(go)  r = RandomNormalLike<seed=1.0>(x)  y = Concat<axis=0>(r, r)  s = ReduceSum<keepdims=0>(r)
        }> }"""
    )
    partition_and_check(model, "a=x,_ r=x,_", feeds=[{"B": 1}])


def test_training_mode_dropout_between_other_ops_is_applied(tmp_path):
    model = parse_test_model(
        """(float[4,2000] a) => (float[4,2000] o) <float half = {0.5}, bool on = {1}>
        { b = Neg(a)  r = Dropout(b, half, on)  o = Abs(r) }"""
    )
    ap.partition(model, "x=2", shardings={"a": "x,_"}, plan="propagate").save(tmp_path)
    assert run_in_process(tmp_path, make_random_feeds(model, **FEEDS))["o"].std() == pytest.approx(0.5, abs=0.01)


def test_replicas_are_equal():
    text = """(float[6] a) => (float[6] o) {
        r = RandomUniform<shape=[1]>()  z = Sub(a, a)  s = Add(z, r)  m = ReduceMax(s)  o = Sub(s, m) }"""
    assert count_collectives(partition_and_check(text, "a=x", "x=3"))["Broadcast"] == 1
