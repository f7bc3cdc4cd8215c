"""The deadlock check. Each case corrupts a rank's program, as a faulty pass might."""

import onnx_ir as ir
import pytest

import autoparallel as ap
from tests.support.graphs import parse_test_model

MODEL = """(bool c, int64 n, float[6,4] a) => (float[1,4] o, float[1,4] p, float[1,4] q)
    <int64[1] x = {0}, float z = {0}> {
    o = ReduceSum(a, x)  m = ReduceMax(a, x)  p = Neg(m)  t = ReduceSum<keepdims=0>(p)  d = Less(t, z)
    q = If(d) <then_branch = yes () => (float[1,4] r) {
        r = Loop(n, "", o) <body = step (int64 i, bool go, float[1,4] s) => (bool on, float[1,4] u) {
            on = Identity(go)  e = Mul(a, s)  f = ReduceMin(e, x)  u = Sin(f) }> },
        else_branch = no () => (float[1,4] r) { r = Neg(o) }> }"""


def find_node(program, op_type, **attributes):
    nodes = (node for node in program.main.graph.all_nodes() if node.op_type == op_type)
    return next(
        node for node in nodes if all(node.attributes[key].value == expected for key, expected in attributes.items())
    )


def bypass_node(node):
    ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0], replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def drop_loop_collective(parts):
    bypass_node(find_node(parts[1], "AllReduce", op="min"))


def drop_last_collective(parts):
    bypass_node([node for node in parts[1].main.graph.all_nodes() if node.op_type == "AllReduce"][-1])


def change_reduction(parts):
    find_node(parts[1], "AllReduce", op="max").attributes.add(ir.AttrString("op", "min"))


def change_type(parts):
    find_node(parts[1], "AllReduce", op="max").outputs[0].type = ir.TensorType(ir.DataType.DOUBLE)


def change_shape(parts):
    find_node(parts[1], "AllReduce", op="max").outputs[0].shape = ir.Shape([4])


def drop_condition_broadcast(parts):
    for program in parts:
        bypass_node(find_node(program, "Broadcast"))


def change_condition(parts):
    find_node(parts[1], "If").replace_input_with(0, parts[1].main_block.inputs[0])


def change_trip_count(parts):
    find_node(parts[1], "Loop").replace_input_with(0, ir.val("two", const_value=ir.tensor(2)))


def swap_branches(parts):
    attributes = find_node(parts[1], "If").attributes
    then_graph, else_graph = attributes["then_branch"].value, attributes["else_branch"].value
    attributes.add(ir.AttrGraph("then_branch", else_graph))
    attributes.add(ir.AttrGraph("else_branch", then_graph))


def drop_group_creation(parts):
    for program in parts:
        program.startup.graph.remove(list(program.startup_block))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            drop_loop_collective,
            r"rank 0's AllReduce 'f/AllReduce' in main > If .* > then_branch > Loop .* > body is matched with",
        ),
        (drop_last_collective, r"rank 0 would wait forever at AllReduce .* in main: rank 1 never reaches it"),
        (change_reduction, r"AllReduce '.*' in main .* different collectives"),
        (change_type, "types differ"),
        (change_shape, "shapes differ"),
        (drop_condition_broadcast, "conditions around them may differ"),
        (change_condition, "conditions around them may differ"),
        (change_trip_count, "conditions around them may differ"),
        (swap_branches, "in main > If .* > else_branch"),
        (drop_group_creation, r"no rank creates the group \[0, 1\]"),
    ],
)
def test_mismatched_ranks_are_detected_and_nothing_is_written(damage, message, tmp_path):
    class Damage(ap.Pass):
        name = "damage"

        def run(self, parts):
            damage(parts)
            return True

    parts = ap.partition(parse_test_model(MODEL), "x=2", shardings={"a": "x,_"}, plan="propagate")
    with pytest.raises(ap.AutoParallelError, match=f"after the pass damage, .*{message}"):
        ap.PassManager([Damage()]).apply(parts)
    with pytest.raises(ap.AutoParallelError, match=message):
        parts.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())
