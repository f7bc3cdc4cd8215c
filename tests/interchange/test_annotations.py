import json
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from examples import control_flow, transformer
from tests.support.clusters import build_mlp
from tests.support.graphs import (
    assert_same,
    count_collectives,
    get_planned_layout,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)
from tests.support.random_graphs import make_random_case

MLP = """(float[B,8] a, float[8,24] w1, float[24,8] w2) => (float[B,8] o) {
    h = MatMul(a, w1)  g = Relu(h)  o = MatMul(g, w2) }"""
ROWS = [{"B": 1}, {"B": 3}]
RESTORED = "The plan is the one that the model is annotated with."


def run_annotate(model, tmp_path, *options):
    onnx.save(model, tmp_path / "plain.onnx")
    arguments = ["annotate", str(tmp_path / "plain.onnx"), "-o", str(tmp_path / "annotated.onnx"), *options]
    assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    return onnx.load(tmp_path / "annotated.onnx")


def build_annotated_mlp(devices, *specs, stages=()):
    """Return the MLP as another tool would annotate it. A spec is (node, tensor, devices or groups, sharded dims)."""
    model = parse_test_model(MLP)
    model.ir_version = 11
    model.configuration.add(name="theirs", num_devices=devices)
    entries = [node.device_configurations.add(configuration_id="theirs") for node in model.graph.node]
    for entry, stage in zip(entries, stages):
        entry.pipeline_stage = stage
    for node, tensor, shard_devices, sharded_dims in specs:
        spec = entries[node].sharding_spec.add(tensor_name=tensor)
        for index, group in enumerate(shard_devices):
            spec.device.append(group if isinstance(group, int) else -1 - index)
            if not isinstance(group, int):
                spec.index_to_device_group_map.add(key=-1 - index, value=group)
        for axis, factors in sharded_dims.items():
            dim = spec.sharded_dim.add(axis=axis)
            for size, count in factors:
                dim.simple_sharding.add(dim_value=size, num_shards=count)  # a size of None is left out
    return model


def compile_files(model, mesh, directory, **options):
    ap.partition(model, mesh, **options).save(directory)
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".json"}


@pytest.mark.parametrize("mesh", ["2x2", "3", "pp=2,tp=2"])
def test_annotating_and_then_partitioning_gives_the_same_programs(mesh, tmp_path):
    model = transformer.build(layers=1, width=32, qkv="split", kv_heads=2, cache=True, tied=True, positions=8)
    result = run_annotate(model, tmp_path, "--mesh", mesh)
    onnx.checker.check_model(result)
    feeds = transformer.build_feeds(model)
    assert_same(run_reference_model(result, feeds)["logits"], run_reference_model(model, feeds)["logits"])
    assert compile_files(result, mesh, tmp_path / "after") == compile_files(model, mesh, tmp_path / "before")


def test_layouts_in_subgraphs_round_trip(tmp_path):
    model = control_flow.build_model("nested")
    result = run_annotate(
        model, tmp_path, "--mesh", "2", "--shard", "g=_,_", "--shard", "w1=_,tp", "--plan", "propagate"
    )
    options = {"shardings": {"g": "_,_", "w1": "_,tp"}, "plan": "propagate"}
    assert compile_files(result, 2, tmp_path / "after") == compile_files(model, 2, tmp_path / "before", **options)


def test_standard_annotations_restore_plan_without_metadata(tmp_path):
    result = run_annotate(
        parse_test_model(MLP), tmp_path, "--mesh", "2x2", "--shard", "w1=_,3*8:tp", "--shard", "o=dp,_"
    )
    (spec,) = (s for s in result.graph.node[0].device_configurations[0].sharding_spec if s.tensor_name == "w1")
    assert [list(entry.value) for entry in spec.index_to_device_group_map] == [[0, 2], [1, 3]]
    assert [(part.dim_value, part.num_shards) for part in spec.sharded_dim[0].simple_sharding] == [(3, 1), (8, 2)]
    del result.metadata_props[:]
    parts = partition_and_check(result, mesh=None, devices=4, feeds=ROWS)
    assert [get_planned_layout(parts, name) for name in ("a", "w1", "w2")] == ["dp,_", "_,3*8:tp", "3*8:tp,_"]


def test_edited_annotation_overrides_saved_plan(tmp_path):
    result = run_annotate(parse_test_model(MLP), tmp_path, "--mesh", "2", "--shard", "w1=_,tp")
    (spec,) = (s for s in result.graph.node[0].device_configurations[0].sharding_spec if s.tensor_name == "w1")
    spec.sharded_dim[0].CopyFrom(onnx.ShardedDimProto(axis=0, simple_sharding=[{"dim_value": 8, "num_shards": 2}]))
    assert get_planned_layout(partition_and_check(result, mesh="2", feeds=ROWS), "w1") == "tp,_"


def test_third_party_annotations_are_completed():
    model = build_annotated_mlp(4, (0, "w1", [[0, 1], [2, 3]], {-1: [(24, 2)]}))
    parts = partition_and_check(model, mesh="x=2,y=2", plan="propagate", feeds=ROWS)
    assert (get_planned_layout(parts, "w1"), get_planned_layout(parts, "w2"), count_collectives(parts)) == (
        "_,x",
        "x,_",
        {"AllReduce": 1},
    )
    assert get_planned_layout(partition_and_check(model, "w1=_,y", "x=2,y=2", ROWS), "w1") == "_,y"
    assert (
        get_planned_layout(
            partition_and_check(model, mesh="x=3", plan="propagate", feeds=ROWS, ignore_annotations=True), "w1"
        )
        == "_,_"
    )


def test_consumer_layout_may_differ_from_producer_layout():
    model = build_annotated_mlp(2, (0, "h", [0, 1], {1: [(24, 2)]}), (1, "h", [[0, 1]], {}))
    assert count_collectives(partition_and_check(model, plan="propagate", feeds=ROWS)) == {"AllGather": 1}


def test_annotated_stages_are_kept():
    parts = partition_and_check(build_annotated_mlp(2, stages=[1, 1, 0]), mesh=None, devices=2, feeds=ROWS)
    assert [parts.context.dist_attr(name).stage for name in "hgo"] == [1, 1, 0]


@pytest.mark.parametrize("stages", [[1, 1, 2], [10, 10, 20], [-1, -1, 0]])
@pytest.mark.parametrize("options", [{"mesh": "pp=2"}, {"mesh": None, "devices": 2}])
def test_stages_may_have_any_numbers(stages, options):
    parts = partition_and_check(build_annotated_mlp(2, stages=stages), feeds=ROWS, **options)
    assert [parts.context.dist_attr(name).stage for name in "hgo"] == [0, 0, 1]


@pytest.mark.parametrize("devices", [3, 4])
def test_there_may_be_more_devices_than_stages(devices):
    parts = partition_and_check(build_annotated_mlp(devices, stages=[1, 1, 2]), mesh=None, devices=devices, feeds=ROWS)
    assert len({parts.context.dist_attr(name).stage for name in "hgo"}) == 2


BOTH_DIMS = {0: [(None, 2)], 1: [(None, 2)]}
ROWS_IN_TWO, COLUMNS_IN_TWO = {0: [(None, 2)]}, {1: [(None, 2)]}


@pytest.mark.parametrize(
    ("devices", "specs", "mesh", "layouts", "order"),
    [
        (4, [(0, "w1", [0, 1, 2, 3], BOTH_DIMS)], "x=2,y=2", ["x,y"], None),
        (4, [(0, "w1", [0, 2, 1, 3], BOTH_DIMS)], "x=2,y=2", ["y,x"], None),
        (4, [(0, "w1", [[0, 1], [2, 3]], ROWS_IN_TWO)], "x=2,y=2", ["x,_"], None),
        (2, [(0, "w1", [[0, 1]], {})], "tp=2", ["_,_"], None),
        (2, [(0, "w1", [1, 0], COLUMNS_IN_TWO)], "tp=2", ["_,tp"], "1, 0"),
        (4, [(0, "w1", [2, 0, 3, 1], {1: [(None, 4)]})], "tp=4", ["_,tp"], "2, 0, 3, 1"),
        (
            4,
            [(0, "w1", [[0, 3], [1, 2]], COLUMNS_IN_TWO), (2, "w2", [[0, 1], [3, 2]], COLUMNS_IN_TWO)],
            "x=2,y=2",
            ["_,x", "_,y"],
            "0, 3, 1, 2",
        ),
    ],
)
def test_the_mesh_and_the_order_of_the_devices_follow_from_the_annotations(devices, specs, mesh, layouts, order):
    parts = partition_and_check(build_annotated_mlp(devices, *specs), mesh=None, devices=devices, feeds=ROWS)
    assert (str(parts.context.mesh), [get_planned_layout(parts, name) for _, name, _, _ in specs]) == (mesh, layouts)
    assert not parts.summary.warnings
    assert [note for note in parts.summary.notes if "stand for" in note] == [
        f"The ranks, from 0, stand for its devices {order}."
    ] * bool(order)


@pytest.mark.parametrize(
    ("devices", "shard_devices", "mesh", "nearest"),
    [(4, [0, 1], None, "_,y"), (4, [3, 1], "x=2,y=2", "_,y"), (4, [0, 1], "4", "_,tp"), (3, [2, 0], None, "_,tp")],
)
def test_a_tensor_on_some_of_the_devices_gets_the_nearest_layout(devices, shard_devices, mesh, nearest):
    model = build_annotated_mlp(devices, (0, "w1", shard_devices, COLUMNS_IN_TWO))
    parts = partition_and_check(model, mesh=mesh, devices=None if mesh else devices, feeds=ROWS)
    (warning,) = parts.summary.warnings
    assert get_planned_layout(parts, "w1") == nearest and "'w1'" in warning


@pytest.mark.parametrize("stages", [(), (1, 1, 2)])
@pytest.mark.parametrize(("first", "second"), [([0, 1], [2, 3]), ([3, 1], [0, 2])])
def test_disjoint_device_groups_become_stages(stages, first, second):
    model = build_annotated_mlp(4, (0, "h", first, COLUMNS_IN_TWO), (2, "o", second, COLUMNS_IN_TWO), stages=stages)
    parts = partition_and_check(model, mesh=None, devices=4, feeds=ROWS)
    assert (str(parts.context.mesh), parts.summary.warnings) == ("pp=2,tp=2", [])
    assert [parts.context.dist_attr(name).stage for name in "ho"] == [0, 1]


def test_all_invalid_annotations_are_named():
    model = build_annotated_mlp(
        2,
        (0, "w2", [0, 1], {0: [(24, 2)]}),
        (0, "w1", [0, 5], {1: [(24, 2)]}),
        (0, "h", [0, 1], {2: [(24, 2)]}),
        (1, "g", [0, 1], {1: [(24, 3)]}),
        (2, "o", [0, 1], {1: [(9, 2)]}),
        stages=[0, 1],
    )
    with pytest.raises(ap.AutoParallelError) as caught:
        ap.partition(model, 2)
    causes = ["not an input or output", "no device 5", "axis 2", "3 shards", "no stage 1", "of 8"]
    assert [cause in line for cause, line in zip(causes, str(caught.value).splitlines()[1:])] == [True] * 6
    with pytest.raises(ap.AutoParallelError, match=r"annotated for 2 \('theirs'\) devices, not for 4"):
        ap.partition(model, 4)


def test_a_saved_plan_does_not_depend_on_the_order_of_the_nodes(tmp_path):
    text = """(float[3,7] a, float[7,7] w1, float[7,7] w2) => (float[3,7] o) {
        p = MatMul(a, w1)  q = MatMul(a, w2)  o = Add(p, q) }"""
    result = run_annotate(parse_test_model(text), tmp_path, "--mesh", "2", "--shard", "w1=tp,_", "--shard", "w2=_,tp")
    before = ap.partition(result, 2)
    first, second, last = list(result.graph.node)
    swapped = onnx.ModelProto.FromString(result.SerializeToString())
    del swapped.graph.node[:]
    swapped.graph.node.extend([second, first, last])
    after = ap.partition(swapped, 2)
    assert (after.summary.notes, after.summary.warnings) == ([RESTORED], [])
    assert [get_planned_layout(after, name) for name in "pqo"] == [get_planned_layout(before, name) for name in "pqo"]


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_is_restored(seed, tmp_path):
    case = make_random_case(seed)
    shards = (argument for name, text in dict(case.shardings).items() for argument in ("--shard", f"{name}={text}"))
    result = run_annotate(case.model, tmp_path, "--mesh", case.mesh, "--plan", case.plan, *shards)
    restored = ap.partition(result, case.mesh)
    assert RESTORED in restored.summary.notes
    assert str(restored) == str(ap.partition(case.model, case.mesh, shardings=case.shardings, plan=case.plan))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":2', '"version":99', "format version 99"),
        ('"nodes":{', '"nodes":[{', "damaged"),
        ("op g", "op gone", "no longer has 'main > op gone'"),
        ('"main > op g":["_,tp","_,tp"]', '"main > op g":["_,tp","tp,_"]', "does not allow"),
    ],
)
def test_a_plan_that_cannot_be_restored_gives_a_warning(old, new, cause, tmp_path):
    result = run_annotate(parse_test_model(MLP), tmp_path, "--mesh", "2", "--shard", "w1=_,tp")
    (entry,) = result.metadata_props
    assert old in entry.value
    entry.value = entry.value.replace(old, new)
    parts = partition_and_check(result, mesh="2", feeds=ROWS)
    (warning,) = parts.summary.warnings
    assert "cannot be restored" in warning
    assert cause in warning
    assert [get_planned_layout(parts, name) for name in ("w1", "w2")] == ["_,tp", "tp,_"]


def test_a_saved_plan_may_not_split_over_the_stages(tmp_path):
    uneven = "(float[3,7] a, float[7,7] w1, float[7,7] w2) => (float[3,7] o) { h = MatMul(a, w1)  o = MatMul(h, w2) }"
    result = run_annotate(
        parse_test_model(uneven), tmp_path, "--mesh", "pp=2,tp=2", "--shard", "w1=_,tp", "--plan", "propagate"
    )
    (entry,) = result.metadata_props
    saved = json.loads(entry.value)
    entry.value = json.dumps(saved | {"pins": [], "nodes": json.loads(json.dumps(saved["nodes"]).replace("tp", "pp"))})
    assert "over the axis of the pipeline's stages" in partition_and_check(result, mesh="pp=2,tp=2").summary.warnings[0]


def test_saved_plan_is_rejected_on_too_small_cluster(tmp_path):
    result = run_annotate(parse_test_model(MLP), tmp_path, "--mesh", "4")
    with pytest.raises(ap.AutoParallelError, match="2 devices, too few for 4 ranks"):
        ap.partition(result, 4, cluster=Path(__file__).parents[1] / "stored/1/cluster.toml")


def test_annotate_plans_for_a_cluster_and_a_memory_limit(tmp_path):
    model = build_mlp(4, width=512)
    limit = str(int(ap.partition(model, "dp=2", plan_only=True).summary.peak_bytes * 0.8))
    options = {"cluster": "dgx-h100", "memory_limit": f"{limit} B"}
    result = run_annotate(model, tmp_path, "--mesh", "dp=2", "--cluster", "dgx-h100", "--memory-limit", f"{limit}B")
    assert str(ap.partition(result, "dp=2")) == str(ap.partition(model, "dp=2", **options))
    assert str(ap.partition(result, "dp=2")) != str(ap.partition(model, "dp=2"))
