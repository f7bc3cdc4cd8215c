import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from onnx import save

import autoparallel as ap
from autoparallel.cli.partition import partition
from autoparallel.cluster import Cluster
from autoparallel.errors import InputError
from autoparallel.planner import propagate
from autoparallel.planner.cost.time import compute_timing
from autoparallel.planner.pipeline import Capacity, cut_stages
from examples import transformer
from tests.support.graphs import (
    assert_matches_reference,
    count_collectives,
    get_weight_share,
    parse_test_model,
    partition_and_check,
)
from tests.support.pipelines import build_chain, get_names, get_stage, get_weight_names, list_op_types, list_sends

ROWS = [{"B": 3}]


def test_stages_balance_weights_and_cut_at_small_tensors():
    parts = partition_and_check(build_chain(6), mesh="pp=3", feeds=ROWS)
    assert list_sends(parts) == [(0, 1, "h2"), (1, 2, "h4")]
    assert get_weight_names(parts[1]) == {"w2a", "w2b", "w3a", "w3b"}
    assert [get_stage(parts, name) for name in ("h0", "w1b", "h2", "u2", "w5a", "h6")] == [0, 0, 0, 1, 2, 2]


def test_large_tensor_is_sent_if_balance_requires_it():
    parts = partition_and_check(build_chain(3), mesh="pp=2", feeds=ROWS)
    assert get_weight_share(parts) == 0.5
    assert [name[1] for *_, name in list_sends(parts)] == ["1"]


def test_small_imbalance_is_accepted_for_cheaper_cut():
    parts = partition_and_check(build_chain(21), mesh="pp=2", feeds=ROWS)
    assert [name[0] for *_, name in list_sends(parts)] == ["h"]
    assert 0.5 < get_weight_share(parts) <= 0.53


def test_skip_connection_is_sent_directly_to_its_consumer():
    text = """(float[B,8] x, float[8,8] w0, float[8,8] w1, float[8,8] w2) => (float[B,8] y) {
        a = MatMul(x, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = Add(c, a) }"""
    assert sorted(list_sends(partition_and_check(text, mesh="pp=3", feeds=ROWS))) == [
        (0, 1, "a"),
        (0, 2, "a"),
        (1, 2, "b"),
    ]


def partition_and_verify(mesh, model, **options):
    parts = ap.partition(model, mesh, **options)
    assert_matches_reference(model, parts, [transformer.build_feeds(model, batch=3, past=2)])
    return parts


def test_masks_and_rotary_tables_are_recomputed_and_cache_stays_with_its_layer():
    parts = partition_and_verify("pp=2", transformer.build(width=64, cache=True, rotary=True))
    assert len(list_sends(parts)) == 1
    for layer, program in enumerate(parts):
        assert {"attention_mask", "position_ids"} <= get_names(program.main_block.inputs)
        caches = {
            name for name in get_names([*program.main_block.inputs, *program.main_block.outputs]) if ".key" in name
        }
        assert caches == {f"past_key_values.{layer}.key", f"present.{layer}.key"}


def test_tied_embedding_is_stored_once_for_latency_and_twice_for_throughput():
    model = transformer.build(layers=4, width=32, vocabulary=600, positions=16, tied=True)
    cyclic = partition_and_verify("pp=2", model)
    assert get_weight_share(cyclic) <= 0.53
    assert [send[:2] for send in list_sends(cyclic) if send[0]] == [(1, 0)]
    assert get_stage(cyclic, "logits") == 0
    linear = partition_and_verify("pp=2", model, objective="throughput")
    assert {send[:2] for send in list_sends(linear)} == {(0, 1)}
    assert sum(linear.summary.weight_bytes) >= linear.summary.model_weight_bytes + 600 * 32 * 4


def test_tp_shards_weights_of_each_stage():
    parts = partition_and_verify("2x2x2", transformer.build(layers=4, width=64, positions=16, cache=True))
    assert get_weight_share(parts) <= 0.28
    assert count_collectives(parts)["AllReduce"] <= 5
    assert sorted(send[:2] for send in list_sends(parts)) == [(0, 4), (1, 5), (2, 6), (3, 7)]


LOOKUP_THEN_LAYERS = """(int64[B] ids, float[4000,64] we, float[64,64] w0, float[64,64] w1) => (float[B,64] y) {
    e = Gather(we, ids) a = MatMul(e, w0) y = MatMul(a, w1) }"""


@pytest.mark.parametrize(("objective", "sent"), [("latency", "e"), ("throughput", "a")])
def test_throughput_objective_balances_time(objective, sent):
    text = LOOKUP_THEN_LAYERS.replace("[4000,", "[300,")
    parts = partition_and_check(text, mesh="pp=2", feeds=ROWS, objective=objective, dims={"B": 4096})
    assert list_sends(parts) == [(0, 1, sent)]


def test_summary_explains_uneven_or_empty_stages():
    (note,) = partition_and_check(LOOKUP_THEN_LAYERS, mesh="pp=2", feeds=ROWS).summary.notes
    assert "Stage 0 has 0.97 of the weights" in note
    assert "'we'" in note
    (note,) = partition_and_check(build_chain(1), mesh="pp=5", feeds=ROWS).summary.notes
    assert note == "2 of the 5 stages have no op: the model has too few ops, or cuts cost too much."


QDQ = """(float[B,16] x, int8[16,16] w0, int8[16,16] w1) => (float[B,16] y) <float s = {0.05}, int8 z = {0}> {
    v0 = DequantizeLinear(w0, s, z) v1 = DequantizeLinear(w1, s, z)
    a = MatMul(x, v0) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) b = MatMul(d, v1) y = Add(b, d) }"""


@pytest.mark.parametrize("cuts", [[], ["a"], ["q"]])
def test_cut_does_not_separate_quantize_node_from_its_op(cuts):
    parts = partition_and_check(QDQ, mesh="pp=2", feeds=ROWS, cuts=cuts)
    assert list_sends(parts) == [(0, 1, "q")]
    assert list_op_types(parts[1]).count("DequantizeLinear") == 2


def test_integer_product_stays_with_its_scaling():
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(h{0}) m{0} = Mul(s{0}, s) i{0} = MatMulInteger(q{0}, w{0}, z{0})
        f{0} = Cast<to=1>(i{0}) h{1} = Mul(f{0}, m{0}) """
    head = "(float[B,16] h0, uint8[16,16] w0, uint8[16,16] w1) => (float[B,16] h2) <float s = {0.01}>"
    parts = partition_and_check(f"{head} {{ {layer.format(0, 1)} {layer.format(1, 2)} }}", mesh="pp=2", feeds=ROWS)
    assert list_sends(parts) == [(0, 1, "h1")]


def test_sequence_is_sent_only_at_named_cut():
    text = """(float[B,8] x, float[8,8] w0, float[8,8] w1) => (float[B,8] y) {
        a = MatMul(x, w0) s = SequenceConstruct(a, a) c = ConcatFromSequence<axis=0>(s)
        m = ReduceMax(c) b = Mul(x, m) y = MatMul(b, w1) }"""
    assert list_sends(partition_and_check(text, mesh="pp=2", feeds=ROWS)) == [(0, 1, "m")]
    assert list_sends(partition_and_check(text, mesh="pp=2", feeds=ROWS, cuts=["s"])) == [(0, 1, "s")]


def test_value_of_unknown_type_is_not_sent():
    model = parse_test_model("""(float[4,8] x, float[8,8] w0, float[8,8] w1) => (float[4,8] y) {
        a = MatMul(x, w0) u = custom.Pack(a) y = custom.Apply(u, w1) }""")
    model.opset_import.add(domain="custom", version=1)
    assert list_sends(ap.partition(model, "pp=2")) == [(0, 1, "a")]
    with pytest.raises(InputError, match="'u': a value whose type is not known would have to be sent"):
        ap.partition(model, "pp=2", cuts=["u"])


def test_named_cut_is_kept_and_other_cuts_are_chosen():
    parts = partition_and_check(build_chain(5), mesh="pp=3", feeds=ROWS, cuts=["u0"])
    assert list_sends(parts)[0] == (0, 1, "u0")
    assert max(len(get_weight_names(program)) for program in parts) == 5


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ("pp=2", {"cuts": ["h11"]}, "no value is named 'h11'. Did you mean 'h1'"),
        ("pp=2", {"cuts": ["w1a"]}, "no stage can end with 'w1a': no rank computes it"),
        ("pp=2", {"cuts": ["h0"]}, "no stage can end with 'h0'"),
        ("pp=2", {"cuts": ["h2"]}, "nothing would be left for the next"),
        ("pp=2", {"cuts": ["u*"]}, "too few stages to cut at 'u0', 'u1'.\nGive it the axis pp=3"),
        ("tp=2", {"cuts": ["h1"]}, "Give it the axis pp=2"),
        ("pp=2", {"objective": "speed"}, "objective must be 'latency' or 'throughput'"),
        ("pp=2", {"shardings": {"w0a": "_,pp"}}, "'w0a' cannot be split over pp"),
        ("pp=2", {"micro_batches": 0}, "must be at least 1"),
        ("tp=2", {"micro_batches": 2}, "micro-batches need a pipeline"),
    ],
)
def test_invalid_request_reports_its_cause(mesh, options, message):
    with pytest.raises(InputError, match=message):
        ap.partition(parse_test_model(build_chain(2)), mesh, **options)


def test_dist_context_with_annotations_and_cuts():
    context = ap.DistContext(ap.load(parse_test_model(build_chain(2))), "pp=2,x=2")
    context.shard("w?a", "_,x")
    context.cut("h1")
    ap.complete(context)
    assert (str(context.dist_attr("w1b")), context.dist_attr("w1b").stage) == ("x,_", 1)
    last = ap.Partitioner(context).partition(rank_id=3)
    groups = [(node.op_type, *node.attributes.get_ints("group")) for node in last.main_block if node.domain]
    assert groups == [("Recv", 1, 3), ("AllReduce", 2, 3)]


def plan_unsplit(text, **dims):
    context = ap.complete(ap.DistContext(ap.load(parse_test_model(text)), "tp=1", dims))
    return context.build_request(), context.plan.sharded


def test_unequal_devices_get_unequal_stages():
    request, sharded = plan_unsplit(build_chain(8, width=256), B=512)

    def count_stage_layers(objective, *capacities):
        stages = cut_stages(replace(request, objective=objective), sharded, capacities)
        return (np.array(stages.weight_bytes) / sum(stages.weight_bytes) * 8).tolist()

    assert count_stage_layers("latency", Capacity(memory=3), Capacity()) == [6, 2]
    assert count_stage_layers("throughput", Capacity(memory=3), Capacity(speed=3)) == [2, 6]
    assert count_stage_layers("throughput", Capacity(), Capacity(speed=3, weight_limit=5 * 2**21)) == [3, 5]
    assert count_stage_layers("throughput", Capacity(weight_limit=1), Capacity(weight_limit=1)) == [4, 4]


def test_stages_increase_latency_and_reduce_period():
    request, sharded = plan_unsplit(build_chain(8, width=256), B=512)
    cluster = Cluster()
    single = compute_timing(sharded, cluster)
    pipelined = propagate(replace(request.with_mesh(ap.ProcessMesh("pp=4")), objective="throughput")).prediction.timing
    assert pipelined.latency - single.latency == pytest.approx(
        3 * (cluster.inside.latency + 2**19 / cluster.inside.bandwidth)
    )
    assert single.period / 4 < pipelined.period < single.period / 3.7
    options = {"dims": {"B": 512}, "objective": "throughput", "plan_only": True}
    model = parse_test_model(build_chain(8, width=256))
    steps = [ap.partition(model, "pp=4", micro_batches=n, **options).summary.step_seconds for n in (16, 2, 1)]
    assert pipelined.period < steps[0] < steps[1] < steps[2] == pytest.approx(pipelined.latency)


def test_cli_accepts_cuts_and_objective(tmp_path):
    save(parse_test_model(build_chain(2)), tmp_path / "model.onnx")
    options = ["--mesh", "pp=2", "--cut", "u1", "--objective", "throughput", "--micro-batches", "3", "--dim", "B=8"]
    result = CliRunner().invoke(partition, [str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), *options])
    assert "sends 2.0 KiB: 'u1'" in result.output
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert [port["ranks"] for port in manifest["inputs"] + manifest["outputs"]] == [[0], [1]]
    assert (manifest["plan"]["pipeline"]["objective"], manifest["plan"]["pipeline"]["micro_batches"]) == (
        "throughput",
        3,
    )
