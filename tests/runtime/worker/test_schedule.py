from autoparallel.runtime.worker.segments.constants import ConstantTable
from autoparallel.runtime.worker.segments.schedule import build_schedule
from tests.support.programs import make_numbers, parse_program


def format_schedule(nodes):
    nodes = nodes.replace("@", "@AllReduce").replace("%", "@AsyncNetBarrier")
    schedule = build_schedule(parse_program(f"g (float[2] x, bool c) => (float[2] y) {{ {nodes} }}").graph.node, ["y"])
    kinds = [[step.kind] if step.kind in ("start", "wait") else [] for step in schedule]
    return [" ".join(kind + [node.output[0] for node in step.nodes]) for kind, step in zip(kinds, schedule)]


def test_nodes_keep_their_program_order():
    nodes = "a = Neg(x) r = @(a) b = Abs(x) s = @(b) t = @(x) d = Neg(r) y = Sum(d, s, t)"
    assert format_schedule(nodes) == ["a", "r", "b", "s", "t", "d y"]


def test_dead_nodes_are_dropped_unless_they_communicate():
    assert format_schedule("a = Neg(x) dead = Abs(x) r = @(a) y = Abs(a)") == ["a", "r", "y"]


def test_only_communicating_control_flow_is_a_separate_step():
    nodes = """a = Neg(x)
        b = If(c) <then_branch = t () => (float[2] p) {{ p = {}(a) }}, else_branch = e () => (float[2] x) {{ }}>
        y = Abs(b)"""
    assert format_schedule(nodes.format("Neg")) == ["a b y"]
    assert format_schedule(nodes.format("@")) == ["a", "b", "y"]


def test_wait_for_asynchronous_node_precedes_its_barrier():
    nodes = """a = Neg(x) early = Abs(x) r = @<sync_op=0>(a) overlapped = Relu(x) awaited = %(r) late = Sqrt(x)
        y = Sum(early, overlapped, awaited, late)"""
    assert format_schedule(nodes) == ["a early", "start r", "overlapped", "wait r", "awaited", "late y"]


def test_wait_without_barrier_precedes_first_consumer_or_ends_the_block():
    nodes = "unread = @<sync_op=0>(x) r = @<sync_op=0>(x) y = Neg(r)"
    assert format_schedule(nodes) == ["start unread", "start r", "wait r", "y", "wait unread"]


def test_constants_depend_only_on_initializers():
    text = """g (float[1,200] x, int64[1] i) => (float[1,200] y) {
        turned = Transpose(twice) noise = RandomUniformLike(small) row = Gather(once, i)
        a = MatMul(x, turned) b = MatMul(a, twice) y = MatMul(b, once)
    }"""
    weights = {"once": make_numbers(200, 200), "twice": make_numbers(200, 200), "small": make_numbers(2)}
    constants = ConstantTable(parse_program(text, **weights).graph)
    assert [name for name in ("turned", "noise", "row", "a") if name in constants] == ["turned"]
    assert [name for name in weights if constants.is_shared_weight(name)] == ["twice"]
