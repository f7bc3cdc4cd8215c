"""Each suggested flag is parsed by a shell, and the result is passed to `partition`."""

import re
import subprocess

import pytest

from autoparallel.cli.options import parse_shards
from autoparallel.sharding.factors import get_dim_axes
from examples import transformer
from tests.support.graphs import get_planned_layout
from tests.support.grouped_attention import DECODING, build_grouped_attention
from tests.support.pipelines import build_chain
from tests.support.plans import (
    BRANCHES,
    MLP,
    SPECIAL_NAMES,
    explain_parts,
    get_replicated,
    list_collectives,
    plan_model,
    rename_values,
)

NO_RULE = "(float[B,8,8] a, float[8,8] w) => (float[B,8,8] o) { i = com.microsoft.Inverse(w)  o = MatMul(a, i) }"


def parse_with_shell(flag):
    printed = subprocess.run(["sh", "-c", f"printf '%s\\n' {flag}"], capture_output=True, text=True, check=True)
    option, text = printed.stdout.splitlines()
    assert option == "--shard"
    return parse_shards(None, None, [text])


@pytest.mark.parametrize(
    ("model", "mesh", "shard"),
    [
        (MLP, "2x2", ""),
        (MLP, "x=2", "a=x,_ o=_,_"),
        (MLP, "x=2", "w1=_,x g=_,_"),
        (BRANCHES, "2", ""),
        (rename_values(MLP, SPECIAL_NAMES), "2", ""),
        (rename_values(MLP, SPECIAL_NAMES), "x=2", "a=x,_"),
        (transformer.build(layers=1, width=32, positions=16, qkv="split", kv_heads=2), "2", ""),
    ],
    ids=range(7),
)
def test_each_flag_has_its_stated_effect(model, mesh, shard):
    before = explain_parts(plan_model(model, mesh, shard))
    hinted = [entry for entry in (*list_collectives(before), *get_replicated(before).values()) if entry.change]
    assert hinted
    for entry in {entry.change.effect: entry for entry in hinted}.values():
        effect, ((pattern, layout),) = entry.change.effect, parse_with_shell(entry.change.flag)
        shardings = dict(entry.split("=") for entry in shard.split())
        assert (pattern in shardings) == effect.startswith("in place of its annotation")
        parts = plan_model(model, mesh, shard, shardings={**shardings, pattern: layout})
        annotated = [value for value in parts.context.annotations if value.name not in shardings.keys() - {pattern}]
        assert annotated
        for attr in map(parts.context.dist_attr, annotated):
            if split := re.search(r"splits its dim (\d) over (\w+)", effect):
                assert get_dim_axes(attr.dims[int(split[1])]) == (split[2],)
            elif replication := re.search(r"whole along (\w+)", effect):
                assert replication[1] not in attr.axes
            else:
                assert str(attr) == layout
        if re.search("summed over|as it is made", effect):
            assert entry.reason not in [other.reason for other in list_collectives(explain_parts(parts))]


@pytest.mark.parametrize(
    ("options", "planned_mesh"),
    [
        ({"mesh": "4"}, "tp=2,tp_inner=2"),
        ({"mesh": "tp=2,tp_inner=2"}, "tp=2,tp_inner=2"),
        ({"mesh": None, "devices": 4}, "x=4"),
    ],
    ids=str,
)
def test_flags_name_only_axes_that_the_command_accepts(options, planned_mesh):
    options = {"dims": DECODING, **options}
    parts = plan_model(build_grouped_attention(2), **options)
    assert str(parts.context.mesh) == planned_mesh
    explanation = explain_parts(parts)
    changes = [
        entry.change
        for entry in (*list_collectives(explanation), *get_replicated(explanation).values())
        if entry.change
    ]
    assert changes
    for change in changes:
        ((name, expected_layout),) = shardings = parse_with_shell(change.flag)
        assert (
            get_planned_layout(plan_model(build_grouped_attention(2), shardings=shardings, **options), name)
            == expected_layout
        )


def test_replicated_weight_is_counted_in_full():
    before = plan_model(MLP, "x=2", "w1=_,x w2=x,_")
    after = plan_model(MLP, "x=2", "w1=_,_ w2=x,_")  # each rank slices w1 at load
    added_bytes = 4 * 32 * 64 // 2
    assert after.summary.peak_bytes - before.summary.peak_bytes >= added_bytes
    assert [rank["weights"] for rank in explain_parts(after).memory] == [
        size + added_bytes for size in before.summary.weight_bytes
    ]


def test_glob_matches_exactly_the_copies_of_a_layer():
    text = (
        build_chain(4)
        .replace("w0a,", "w0a, float[16,16] wother,")
        .replace("h4 = MatMul(r3, w3b)", "p = MatMul(r3, w3b)")
    )
    text = text.replace(" }", " h4 = MatMul(p, wother) }")
    change = get_replicated(explain_parts(plan_model(text, "x=2", plan="propagate")))["w0a"].change
    assert (change.flag, change.every_copy) == ("--shard 'w*a=_,x'", True)
    change = get_replicated(explain_parts(plan_model(text.replace("wother", "wothera"), "x=2", plan="propagate")))[
        "w0a"
    ].change
    assert (change.flag, change.every_copy) == ("--shard w0a=_,x", False)


@pytest.mark.parametrize(
    ("model", "mesh", "shard", "name", "reason", "has_flag"),
    [
        (MLP, "dp=2", "", "w1", "dp splits the batch, not the weights", False),
        (MLP, "x=2", "a=x,_", "w1", "no annotation reaches it", True),
        (MLP, "x=2", "w1=_,_", "w1", "it is annotated so", True),
        (MLP, "2", "", "w3", "LayerNormalization needs it whole", False),
        (NO_RULE, "2", "", "w", "Inverse runs replicated: ", False),
    ],
    ids=range(5),
)
def test_replicated_weight_has_reason(model, mesh, shard, name, reason, has_flag):
    report = get_replicated(explain_parts(plan_model(model, mesh, shard)))[name]
    assert report.reason.startswith(reason)
    assert bool(report.change) == has_flag


def test_op_without_rule_is_listed():
    parts = plan_model(NO_RULE, "2")
    report = get_replicated(explain_parts(parts))["i"]
    assert (report.type, report.reason) == ("Inverse", parts.summary.replicated[0].reason)


def test_no_flag_names_weight_created_by_pass():
    text = """(float[2,32] a, float[32,48] w) => (float[2,32] q, float[2,16] k) {
        p = MatMul(a, w)  sizes = Constant<value_ints = [32, 16]>()  a1, a2 = Split<axis = 1>(p, sizes)
        q = Relu(a1)  k = Relu(a2) }"""
    report = get_replicated(explain_parts(plan_model(text, "x=2", plan="propagate")))
    assert {name: entry.change for name, entry in report.items()} == {"w[0:32]": None, "w[32:48]": None}
