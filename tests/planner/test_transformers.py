"""Without annotations, the planner finds Megatron's plan for every form in which exporters write a transformer."""

import pytest

import autoparallel as ap
from examples import transformer
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)

SIZES = [(1, 3, 0), (3, 1, 4), (4, 5, 2)]  # batch, length, past


def partition_and_verify(mesh, **options):
    model = transformer.build(width=96, positions=16, **options)
    parts = ap.partition(model, mesh)
    assert_matches_reference(model, parts, [transformer.build_feeds(model, *sizes) for sizes in SIZES])
    return parts


@pytest.mark.parametrize(
    "options",
    [
        {"qkv": "separate"},
        {"qkv": "split", "gemm": True, "tied": True, "cache": True},
        {"qkv": "slices", "cache": True},
        {"qkv": "reshape"},
        {"qkv": "split", "kv_heads": 2, "rotary": True, "gated": True, "cache": True},
    ],
    ids=str,
)
def test_two_all_reduces_per_layer_and_half_the_weights(options):
    parts = partition_and_verify("2x2", **options)
    assert count_collectives(parts).total() <= 5
    assert get_weight_share(parts) <= 0.54
    assert get_planned_layout(parts, "input_ids") == "dp,_"
    if options.get("cache"):
        assert (
            get_planned_layout(parts, "past_key_values.1.key")
            == get_planned_layout(parts, "present.1.value")
            == "dp,tp,_,_"
        )


def test_uneven_head_groups_keep_cache_split():
    parts = partition_and_verify("2", heads=6, kv_heads=3, rotary=True, cache=True)
    assert get_planned_layout(parts, "present.0.key") == "_,tp,_,_"
    assert count_collectives(parts).total() <= 5


def test_single_key_head_is_replicated():
    parts = partition_and_verify("4", kv_heads=1, rotary=True, cache=True)
    assert (get_planned_layout(parts, "layers.0.q.weight"), get_planned_layout(parts, "present.0.key")) == (
        "_,tp",
        "_,_,_,_",
    )
    assert count_collectives(parts).total() <= 5


def test_batch_split_needs_no_communication():
    parts = partition_and_verify("dp=2", qkv="split", gemm=True, cache=True)
    assert (count_collectives(parts), get_planned_layout(parts, "logits")) == ({}, "dp,_,_")


def test_free_axis_takes_cheapest_split():
    text = "(float[{},512] a, float[512,512] w) => (float[{},512] o) {{ h = MatMul(a, w)  o = Relu(h) }}"
    assert get_planned_layout(partition_and_check(text.format(1, 1)), "w") == "_,x"
    assert get_planned_layout(partition_and_check(text.format(4096, 4096)), "a") == "x,_"


def test_model_without_batch_adds_note():
    parts = partition_and_check("(float[1,64] a, float[64,64] w) => (float[1,64] o) { o = MatMul(a, w) }", mesh="dp=2")
    assert "no batch to split" in str(parts.summary)


def test_annotations_constrain_search():
    model = transformer.build(layers=1)
    parts = ap.partition(model, "2", shardings={"layers.0.up.weight": "tp,_", "logits": "_,_,_"})
    assert (get_planned_layout(parts, "layers.0.up.weight"), get_planned_layout(parts, "logits")) == ("tp,_", "_,_,_")
    assert get_weight_share(parts) <= 0.54
    assert_matches_reference(model, parts, [transformer.build_feeds(model)])


def test_large_input_is_not_split_and_regathered():
    text = "(float[B,64] a, float[64,64] w) => (float[B,64] o) { h = MatMul(a, w)  o = Relu(h) }"
    parts = partition_and_check(text, mesh="2", feeds=[{"B": 3}], dims={"B": 100000})
    assert (get_planned_layout(parts, "a"), count_collectives(parts)) == ("_,_", {})


def test_empty_tensor_at_planned_sizes_warns():
    text = "(float[B,1,T] a, float[4,1,200] w) => (float[B,4,U] o) { o = Conv(a, w) }"
    warnings = [ap.partition(parse_test_model(text), "dp=2", dims=dims).summary.warnings for dims in ({}, {"T": 400})]
    assert warnings == [["At the sizes planned for, 'o' is empty. Give realistic ones with --dim."], []]
