"""KV caches, long prompts, and plans for several workloads."""

import contextlib
import json
import re
import tempfile

import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.errors import InputError
from autoparallel.runtime import run_in_process
from examples import transformer
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_planned_layout,
    make_random_feeds,
    parse_test_model,
    partition_and_check,
)
from tests.support.grouped_attention import DECODING, build_grouped_attention

CACHE = "past_key_values.0.key"
STEPS = [{"B": 1, "S": 5, "P": 0, "T": 5, "n": [4]}, {"B": 2, "S": 1, "P": 7, "T": 8, "n": [7, 3]}]


def build_decoder(**config):
    return transformer.build(layers=1, cache=True, **config)


def test_subgroup_shares_head_if_ranks_exceed_heads():
    parts = partition_and_check(build_grouped_attention(2), mesh="4", dims=DECODING, feeds=STEPS)
    assert (parts.summary.mesh, str(parts.context.mesh)) == ("tp=4", "tp=2,tp_inner=2")
    assert [get_planned_layout(parts, name) for name in ("pk", "k2", "wq")] == ["_,tp,_,_", "_,tp,_,_", "_,tp+tp_inner"]
    assert parts.summary.peak_bytes <= ap.partition(build_grouped_attention(2), "2", dims=DECODING).summary.peak_bytes


def test_annotated_model_restores_subgroups(tmp_path):
    onnx.save(build_grouped_attention(2), tmp_path / "m.onnx")
    arguments = ["annotate", str(tmp_path / "m.onnx"), "--mesh", "4", "-o", str(tmp_path / "a.onnx")]
    assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    restored = ap.partition(tmp_path / "a.onnx", "4")
    assert (get_planned_layout(restored, "pk"), restored.summary.warnings) == ("_,tp,_,_", [])


@pytest.mark.parametrize("mesh", ["x=2", "x=3"])
def test_fused_cache_is_split_by_length_without_gather(mesh):
    parts = partition_and_check(build_grouped_attention(1), "pk=_,_,x,_ pv=_,_,x,_", mesh, feeds=STEPS)
    assert get_planned_layout(parts, "k2") == "_,_,x,_"
    assert (count_collectives(parts)["AllGather"], count_collectives(parts)["AllReduce"]) == (0, 2)


def test_single_head_is_split_by_length_under_memory_limit():
    unconstrained_peak = ap.partition(build_grouped_attention(1), "2", dims=DECODING).summary.peak_bytes
    parts = partition_and_check(
        build_grouped_attention(1), mesh="2", dims=DECODING, memory_limit=int(0.6 * unconstrained_peak), feeds=STEPS
    )
    assert get_planned_layout(parts, "pk") == get_planned_layout(parts, "k2") == "_,_,tp,_"


def test_long_prompt_is_split_by_heads_in_fused_attention():
    parts = partition_and_check(
        build_grouped_attention(2), "a=_,x,_ o=_,x,_", plan="auto", dims={"S": 4096, "T": 4096, "P": 0}, feeds=STEPS
    )
    assert "x" in get_planned_layout(parts, "y").split(",")[2]


def test_causal_attention_uses_local_queries_and_gathered_keys():
    text = "(float[1,1,S,4] q, float[1,1,S,4] k) => (float[1,1,S,4] o) { o = Attention<is_causal=1>(q, k, k) }"
    parts = partition_and_check(parse_test_model(text, 23), "q=_,_,x,_ k=_,_,x,_", "x=3", feeds=[{"S": 1}, {"S": 8}])
    assert (count_collectives(parts), get_planned_layout(parts, "o")) == ({"AllGather": 1}, "_,_,x,_")


def test_memory_limit_reduces_peak_of_tensor_parallel_plan():
    model, dims = transformer.build(layers=1), {"sequence_length": 64, "batch_size": 64}
    plain = ap.partition(model, "4", dims=dims)
    limited = ap.partition(model, "4", dims=dims, memory_limit=plain.summary.peak_bytes - 1)
    assert limited.summary.peak_bytes < plain.summary.peak_bytes
    assert_matches_reference(model, limited, [transformer.build_feeds(model)])


def test_attention_scores_are_not_communicated_unless_annotated():
    text = """(float[2,4096] a, float[4096,4096] wq, float[4096,4096] wk, float[2,2] v) => (float[2,2] o) {
        q = MatMul(a, wq)  k = MatMul(a, wk)  t = Transpose(k)  s = MatMul(q, t)  p = Softmax(s)  o = MatMul(p, v) }"""
    assert "sum" not in get_planned_layout(ap.partition(parse_test_model(text), "x=2", plan_only=True), "s")
    forced = ap.partition(parse_test_model(text), "x=2", shardings={"s": "x,_", "p": "_,_"}, plan_only=True)
    assert get_planned_layout(forced, "p") == "_,_"


def test_cache_is_recognized_and_costed_as_resident():
    def plan_step(past):
        dims = {"sequence_length": 1, "past_sequence_length": past}
        return ap.partition(build_decoder(), "2", dims=dims, cluster="dgx-h100", plan_only=True)

    short, long = plan_step(1), plan_step(10_000)
    assert {old.name for old in long.context.build_request().states} == {CACHE, "past_key_values.0.value"}
    assert long.summary.step_seconds < 1.5 * short.summary.step_seconds


SINGLE_LAYER = """(float[64,512] a, float[512,512] w1) => (float[64,512] o) { h = MatMul(a, w1)  o = Tanh(h) }"""


def test_tied_values_get_the_same_layout():
    free, tied = (partition_and_check(SINGLE_LAYER, mesh="2", ties=ties) for ties in ({}, {"o": "a"}))
    assert get_planned_layout(free, "a") != get_planned_layout(free, "o")
    assert get_planned_layout(tied, "a") == get_planned_layout(tied, "o")


@pytest.mark.parametrize(("ties", "message"), [({"o": "b"}, "no input"), ({"o": "n"}, "types or shapes differ")])
def test_invalid_tie_is_rejected(ties, message):
    with pytest.raises(InputError, match=message):
        ap.partition(build_grouped_attention(2), "2", ties=ties)


def test_workloads_give_weighted_time_and_maximum_memory(tmp_path):
    onnx.save(build_decoder(), tmp_path / "m.onnx")

    def run_partition(*options):
        arguments = ["partition", str(tmp_path / "m.onnx"), "--mesh", "1", "--plan-only", "--json", *options]
        return json.loads(CliRunner().invoke(command, arguments, catch_exceptions=False).stdout)

    prefill, decoding = "sequence_length=512,past_sequence_length=0", "sequence_length=1, past_sequence_length=512"
    first, later = (run_partition("--workload", entry) for entry in (prefill, decoding))
    both = run_partition("--workload", f"99: {decoding}", "--workload", prefill)
    assert both["step_seconds"] == pytest.approx(0.01 * first["step_seconds"] + 0.99 * later["step_seconds"])
    assert both["peak_bytes"] == first["peak_bytes"] > later["peak_bytes"]
    assert "99% of the steps with sequence_length=1, past_sequence_length=512" in both["assumptions"]


def test_most_frequent_workload_determines_plan():
    text = "(float[B,256] a, float[256,256] w1) => (float[B,256] o) { h = MatMul(a, w1)  o = Softmax(h) }"

    def get_input_layout(weight):
        workloads = [(weight, {"B": 4096}), (1, {"B": 1})]
        return get_planned_layout(ap.partition(parse_test_model(text), "x=2", workloads=workloads), "a")

    assert (get_input_layout(1), get_input_layout(1e-9)) == (
        "x,_",
        get_planned_layout(ap.partition(parse_test_model(text), "x=2", dims={"B": 1}), "a"),
    )
    with pytest.raises(InputError, match="positive"):
        get_input_layout(0)


def test_memory_error_suggests_chunk_size_that_fits():
    options = {"memory_limit": "200 MiB", "cluster": None, "plan_only": True}
    with pytest.raises(ap.AutoParallelError, match="would fit in chunks") as error:
        ap.partition(build_decoder(), "2", dims={"sequence_length": 16384, "past_sequence_length": 0}, **options)
    dims = {name: int(size) for name, size in re.findall(r"--dim (\w+)=(\d+)", str(error.value))}
    assert sum(dims.values()) == 16384
    assert ap.partition(build_decoder(), "2", dims=dims, **options).summary.peak_bytes <= 200 * 2**20


def test_unfused_cache_stays_split_by_length():
    model, dims = build_decoder(kv_heads=1), {"sequence_length": 1, "past_sequence_length": 32_000}
    parts = ap.partition(model, "3", shardings={"past_key_values.*": "_,_,tp,_"}, dims=dims)
    assert sum(entry.bytes for entry in parts.summary.collectives) < 20_000
    assert_matches_reference(model, parts, [transformer.build_feeds(model, past=7)])


def test_out_of_range_length_in_length_split_cache_is_rejected():
    model = build_grouped_attention(1)
    parts = ap.partition(model, "x=2", shardings={"pk": "_,_,x,_"}, plan="propagate")
    with tempfile.TemporaryDirectory() as directory, pytest.raises(ap.AutoParallelError):
        parts.save(directory)
        run_in_process(directory, make_random_feeds(model, B=1, S=1, P=3, T=4, n=[9]))


def test_memory_limit_does_not_give_faster_plan_for_long_prompt():
    options = {"dims": {"sequence_length": 2048}, "plan_only": True}
    model = build_decoder(heads=2)
    free = ap.partition(model, "4", **options).summary
    with contextlib.suppress(ap.AutoParallelError):
        limited = ap.partition(model, "4", memory_limit=free.peak_bytes - 1, **options).summary
        assert limited.step_seconds >= 0.95 * free.step_seconds
    assert free.step_seconds < 0.4 * ap.partition(model, "1", **options).summary.step_seconds
