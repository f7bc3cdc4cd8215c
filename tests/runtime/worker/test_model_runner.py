import re

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto

from autoparallel.errors import AutoParallelError
from autoparallel.runtime import run_in_process, run_ranks_in_process
from tests.support.executors import run_output_directory, run_programs
from tests.support.programs import (
    add_startup_programs,
    assert_same,
    compute_mlp_reference,
    make_numbers,
    parse_program,
    run_reference,
    write_mlp,
)

SUM = '@AllReduce<group=[0,1], op="sum">'


def run_in_segments(mains, feeds):
    return run_ranks_in_process(add_startup_programs(mains), feeds)


@pytest.fixture
def check(run):
    """Compares two ranks with ONNX Runtime. `twice(x)` is an all-reduce, and `x + x` in the reference."""

    def check(text, feeds, opset=21, **weights):
        feeds = {name: value if isinstance(value, list | None) else np.asarray(value) for name, value in feeds.items()}
        expected = run_reference(
            parse_program(re.sub(r"twice\((\w+)\)", r"Add(\1, \1)", text), opset, **weights), feeds
        )
        for actual in run([parse_program(text.replace("twice", SUM), opset, **weights)] * 2, [feeds] * 2):
            assert_same(actual, expected)

    return check


@pytest.fixture
def sessions(monkeypatch):
    opened = []
    original = ort.InferenceSession.__init__

    def record_session(self, *arguments, **options):
        opened.append(self)
        original(self, *arguments, **options)

    monkeypatch.setattr(ort.InferenceSession, "__init__", record_session)
    return opened


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_output_directory_runs_with_uneven_and_empty_shards(kind, tmp_path, batch):
    ids = np.arange(batch)
    assert_same(run_output_directory(kind, write_mlp(tmp_path, tp=3, dp=2), {"ids": ids}), compute_mlp_reference(ids))


def test_each_collective_node_follows_its_group_order(run):
    text = """g (float[n,3] x) => (float[] gathered, float[] scattered, float[] swapped, float[] copied) {
        gathered = @AllGather<group=[1,0], axis=0>(x, rows)
        scattered = @ReduceScatter<group=[1,0], op="sum", axis=1>(gathered, columns)
        swapped = @AllToAll<group=[1,0], split_axis=1, concat_axis=0>(x, columns, rows)
        top = ReduceMax(x)
        copied = @Broadcast<group=[1,0], root=0>(top)
    }"""
    full = make_numbers(5, 3)
    main = parse_program(text, rows=np.array([3, 2]), columns=np.array([2, 1]))
    results = run([main] * 2, [{"x": full[3:]}, {"x": full[:3]}])
    for actual, columns in zip(results, [full[:, 2:], full[:, :2]]):
        assert_same(list(actual.values()), [full, 2 * columns, columns, full[3:].max(keepdims=True)])


def test_both_ranks_may_send_before_they_receive(run):
    def main(rank, other):
        return parse_program(f"""g (float[n] x) => (float[m] y) {{
            sent = @Send<group=[{rank},{other}]>(x)
            y = @Recv<group=[{other},{rank}]>()
        }}""")

    feeds = [{"x": make_numbers(100_000)}, {"x": make_numbers(0)}]
    assert_same(run([main(0, 1), main(1, 0)], feeds), [{"y": rank_feeds["x"]} for rank_feeds in feeds[::-1]])


def test_segments_also_send_strings():
    sender = parse_program("g (string[n] x) => () { sent = @Send<group=[0,1]>(x) }")
    receiver, strings = (
        parse_program("g () => (string[n] y) { y = @Recv<group=[0,1]>() }"),
        np.array(["1", "two"], object),
    )
    assert_same(run_in_segments([sender, receiver], [{"x": strings}, {}])[1], {"y": strings})


def test_a_first_send_lets_an_earlier_collective_finish(run):
    """The receiver starts late, and needs the sum before it receives."""
    start = 'total = @AllReduce<group=[0,1], op="sum", sync_op=0>(n)'
    first = f"g (int64[k] n, float[2] x) => (int64[k] total) {{ {start} sent = @Send<group=[0,1]>(x) }}"
    second = f"""g (float[d,d] slow) => (int64[k] again, float[2] y) <int64[k] n> {{
        square = MatMul(slow, slow)  row = ReduceMax<keepdims=0>(square)  top = Cast<to=7>(row)  n = Expand(top, one)
        {start}  again = Neg(total)  y = @Recv<group=[0,1]>()
    }}"""
    feeds = [{"n": np.array([3]), "x": make_numbers(2)}, {"slow": np.zeros((1200, 1200), np.float32)}]
    results = run([parse_program(first), parse_program(second, one=np.array([1]))], feeds, "pp=2")
    assert_same(results[1], {"again": np.array([-3]), "y": make_numbers(2)})


def test_startup_outputs_are_constants_of_the_main_program(kind):
    main = parse_program(
        "g (float[4] x, int64[1] start, int64[1] end) => (float[2] y, int64[1] start) {y = Slice(x, start, end)}"
    )
    startup = "s () => (int64[1] start, int64[1] end) {end = Add(start, two)}"
    programs = [(main, parse_program(startup, start=np.array([2 * rank]), two=np.array([2]))) for rank in range(2)]
    results = run_programs(kind, programs, [{"x": np.float32([1, 2, 3, 4])}] * 2)
    assert_same(results[1], {"y": np.float32([3, 4]), "start": np.array([2])})


def test_outputs_may_be_inputs_constants_or_repeated(check):
    text = """g (float[2] x, float[2] unread) => (float[2] x, float[2] w, float[2] v, float[2] y, float[2] y) {
        v = Neg(w)
        s = twice(v)
        ignored = twice(x)
        y = Add(s, v)
    }"""
    check(text, {"x": make_numbers(2), "unread": make_numbers(2)}, 11, w=make_numbers(2, seed=3))


def test_sequences_optionals_strings_and_untyped_results_cross_segments(check):
    text = """g (float[2] x, optional(float[2]) maybe) => (float[2] y, seq(float[2]) more, bool has, string[2] out) {
        s = SequenceConstruct(x, x)
        text = Cast<to=8>(x)
        o = Optional(x)
        soft = com.microsoft.Gelu(x)
        a = twice(soft)
        more = SequenceInsert(s, a)
        has = OptionalHasElement(maybe)
        inside = OptionalGetElement(o)
        y = Add(a, inside)
        b = twice(y)
        out = Identity(text)
    }"""
    check(text, {"x": make_numbers(2), "maybe": None})


@pytest.mark.parametrize("name", ["BFLOAT16", "INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E5M2"])
def test_narrow_types_cross_segments(check, name):
    saturate = ", saturate=0" if name == "FLOAT8E5M2" else ""
    text = f"""g (float[5] x) => (float[5] y) {{
        narrow = Cast<to={TensorProto.DataType.Value(name)}{saturate}>(x)
        wide = Cast<to=1>(narrow)
        a = twice(wide)
        size = Shape(a)
        same = Expand(x, size)
        late = CastLike(narrow, a)
        y = Sum(late, a, same)
    }}"""
    check(text, {"x": np.float32([0.3, 1, 2.7, 7, np.inf if saturate else 3])})


@pytest.mark.parametrize("second", ["w", "again", "same_scale", "own"])
def test_quantized_weights_are_fused_as_in_the_unsplit_model(check, second):
    text = f"""g (float[3,128] x) => (float[3,128] y) {{
        w = DequantizeLinear(q, s)
        {second if second != "w" else "unread"} = DequantizeLinear(SOURCE)
        a = MatMul(x, w)
        b = twice(a)
        y = MatMul(b, {second})
    }}""".replace("SOURCE", {"again": "q, t", "same_scale": "r, s"}.get(second, "r, t"))
    random = np.random.default_rng(0)
    q, r = random.integers(-127, 128, (2, 128, 128), np.int8)
    s, t = random.random((2, 128), np.float32)
    check(text, {"x": random.standard_normal((3, 128), np.float32)}, q=q, r=r, s=s, t=t)


def test_bfloat16_is_fed_reduced_and_returned(run):
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    main = parse_program(f"g (bfloat16[2] x) => (bfloat16[2] z) {{ y = {SUM}(x) \n z = Identity(y) }}")
    assert_same(run([main] * 2, [{"x": x}] * 2)[0]["z"], x + x)


@pytest.mark.parametrize("condition", [True, False])
def test_if(check, condition):
    text = """g (bool c, float[2] x) => (float[n] y, float[n] z) {
        outer = Neg(x)
        p, z = If(c) <
            then_branch = t () => (float[2] a, float[2] b) <float[2] own = {1, 2}> { m = Mul(x, own) a = twice(m) b = Add(a, w) },
            else_branch = e () => (float[4] d, float[2] f) { d = Concat<axis=0>(outer, w) f = Identity(w) }>
        y = Abs(p)
    }"""  # noqa: E501
    check(text, {"c": condition, "x": make_numbers(2)}, w=make_numbers(2, seed=5))


@pytest.mark.parametrize("communication", ["", f"ignored = {SUM}(x)"])
@pytest.mark.parametrize("condition", [True, False])
def test_branch_may_return_captured_or_repeated_values(run, communication, condition):
    text = f"""g (bool c, float[2] x) => (float[2] y, float[2] z) {{
        y, z = If(c) <then_branch = t () => (float[2] a, float[2] a) {{ {communication} a = Neg(x) }},
                      else_branch = e () => (float[2] x, float[2] w) {{ }}>
    }}"""
    x, w = make_numbers(2), make_numbers(2, seed=5)
    actual = run([parse_program(text, w=w)] * 2, [{"c": np.array(condition), "x": x}] * 2)[0]
    assert_same(actual, {"y": -x, "z": -x} if condition else {"y": x, "z": w})


LOOP = """g (int64 n, bool go, float[1,2] x) => (float[r,2] grown, float[t,1,2] rows, int64[t] trips) {{
    grown, rows, trips = Loop({}, x) <
        body = b (int64 i, bool c, float[k,2] cache) => (bool again, float[l,2] longer, float[1,2] row, int64 trip) {{
            top = ReduceMax<axes=[0]>(cache)
            scaled = Mul(top, x)
            row = twice(scaled)
            longer = Concat<axis=0>(cache, row)
            again = Less(i, stop)
            trip = Identity(i)
        }}>
}}"""


@pytest.mark.parametrize("arguments", ["n, go", 'n, ""', '"", go'])
@pytest.mark.parametrize(("count", "go"), [(0, True), (2, True), (9, True), (3, False)])
def test_loop(check, arguments, count, go):
    check(LOOP.format(arguments), {"n": count, "go": go, "x": np.float32([[1, 2]])}, 11, stop=np.array(3))


def test_no_session_is_built_per_iteration(sessions):
    main = parse_program(LOOP.format("n, go").replace("twice", SUM), 11, stop=np.array(99))
    actual = run_in_segments([main] * 2, [{"n": np.array(20), "go": np.array(True), "x": np.float32([[1, 0]])}] * 2)[0]
    assert (len(actual["rows"]), len(sessions)) == (20, 2 * 2)


SCAN = """g (float[2] s, float[2,t] x, float[t,2] y) => (float[2] last, float[] a, float[] b) {{
    last, a, b = Scan(s, x, y) <num_scan_inputs=2, scan_input_axes=[-1,0], {},
        body = b (float[2] state, float[2] u, float[2] v) => (float[2] next, float[2] p, float[2] q) {{
            p = Sub(state, u)
            q = twice(p)
            next = Add(q, v)
        }}>
}}"""


@pytest.mark.parametrize(
    "scan_attributes",
    ["scan_input_directions=[1,0]", "scan_output_axes=[1,-2], scan_output_directions=[1,0]", "scan_output_axes=[0,-1]"],
)
def test_scan(check, scan_attributes):
    check(
        SCAN.format(scan_attributes).replace("float[]", "float[?,?]"),
        {"s": make_numbers(2), "x": make_numbers(2, 3), "y": make_numbers(3, 2)},
    )


def test_empty_scan_keeps_its_state():
    """ONNX Runtime's own Scan crashes on it, in the unsplit model too."""
    main = parse_program(SCAN.format("scan_output_axes=[1,0]").replace("twice", SUM))
    actual = run_in_segments(
        [main] * 2, [{"s": make_numbers(2), "x": make_numbers(2, 0), "y": make_numbers(0, 2)}] * 2
    )[0]
    assert_same(actual, {"last": make_numbers(2), "a": make_numbers(2, 0), "b": make_numbers(0, 2)})


def test_nested_blocks_capture_from_every_level(check):
    text = """g (int64 n, float[3] x) => (float[3] y) {
        far = Neg(x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[3] carry) => (bool c2, float[3] next) {
            c2 = Identity(c)
            odd = Cast<to=9>(i)
            next = If(odd) <
                then_branch = t () => (float[3] scanned) {
                    scanned = Scan(carry) <num_scan_inputs=1, body = s (float item) => (float out) {
                        both = twice(item)
                        total = ReduceSum<keepdims=0>(far)
                        out = Add(both, total)
                    }>
                },
                else_branch = e () => (float[3] plain) { plain = Mul(carry, far) }>
        }>
    }"""
    check(text, {"n": 3, "x": make_numbers(3)})


def test_a_rank_that_raises_ends_the_others(tmp_path):
    with pytest.raises(AutoParallelError, match=r"Rank [23] failed: .*out of data bounds"):
        run_in_process(write_mlp(tmp_path, dp=2), {"ids": np.array([0, 99])})


@pytest.mark.parametrize("other", ["y = Neg(x)", "y = @Recv<group=[0,1]>()"])
def test_ranks_that_disagree_fail_rather_than_hang(other):
    mains = [parse_program(f"g (float[2] x) => (float[2] y) {{ {line} }}") for line in (f"y = {SUM}(x)", other)]
    with pytest.raises(AutoParallelError, match="will never send"):
        run_in_segments(mains, [{"x": make_numbers(2)}] * 2)


def test_a_group_must_come_from_the_startup_block():
    main = parse_program(f"g (float[2] x) => (float[2] y) {{ y = {SUM}(x) }}")
    with pytest.raises(AutoParallelError, match=r"creates no group \[0, 1\]"):
        run_ranks_in_process([(main, parse_program("s () => () {}"))] * 2, [{"x": make_numbers(2)}] * 2)
