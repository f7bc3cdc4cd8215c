import numpy as np
import pytest

import autoparallel as ap
from autoparallel.runtime.worker.segments.program import SegmentedProgram
from examples import transformer
from tests.support.graphs import (
    assert_matches_reference,
    assert_same,
    parse_test_model,
    partition_and_check,
    run_reference_model,
)
from tests.support.pipelines import build_chain


def wrap_nodes(nodes, inputs="", result="float[B,8]", constants=""):
    """Return the text of a model with two layers followed by `nodes`, which compute `y` from `h`."""
    return f"""(float[B,8] x, float[8,8] w0, float[8,8] w1 {inputs}) => ({result} y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}, int64[1] second = {{1}} {constants}> {{
        a = MatMul(x, w0) h = MatMul(a, w1) shape = Shape(x) rows = Gather(shape, zero) {nodes} }}"""


@pytest.fixture
def run_sizes(monkeypatch):
    """The row count of `x` or `h0` in each run of a program that has that input."""
    seen, run = [], SegmentedProgram.run

    def run_and_record(self, feeds, *args, **kwargs):
        seen.extend(len(feeds[name]) for name in ("x", "h0") if name in feeds)
        return run(self, feeds, *args, **kwargs)

    monkeypatch.setattr(SegmentedProgram, "run", run_and_record)
    return seen


@pytest.mark.parametrize(("rows", "expected_sizes"), [(7, [3, 2, 2]), (2, [1, 1]), (1, [1]), (0, [0])])
def test_micro_batch_count_is_limited_by_row_count(run_sizes, rows, expected_sizes):
    partition_and_check(build_chain(2), mesh="pp=2", feeds=[{"B": rows}], micro_batches=3)
    assert run_sizes == expected_sizes


def test_step_is_split_only_with_enough_work(run_sizes):
    parts = partition_and_check(build_chain(2, width=256), mesh="pp=2", feeds=[{"B": 2}], dims={"B": 512})
    assert run_sizes == [2]
    assert parts.summary.pipeline.micro_batches > 2
    single = partition_and_check(
        build_chain(2, width=256), mesh="pp=2", feeds=[{"B": 512}], dims={"B": 512}, micro_batches=1
    )
    assert parts.summary.step_seconds < 0.8 * single.summary.step_seconds
    assert run_sizes == [2, 512]
    partition_and_check(build_chain(2, width=256), mesh="pp=2", feeds=[{"B": 512}])
    assert len(run_sizes) - 2 == parts.summary.pipeline.micro_batches


@pytest.mark.parametrize("layouts", ["x=x,_ z=_,_ y=_,_", "x=_,_ z=x,_ y=x,_"])
def test_replicated_and_split_operands_use_the_same_rows(layouts):
    text = wrap_nodes("y = Add(h, z)", ", float[B,8] z")
    parts = partition_and_check(text, layouts, "pp=2,x=3", feeds=[{"B": rows} for rows in (11, 7, 2)], micro_batches=3)
    assert parts.context.plan.batching.shards == 3


ROW_INDICES = "n = Range(zero, rows, one) column = Unsqueeze(n, second) "
FLAT_ROW_INDICES = (
    ROW_INDICES + "start = Mul(column, stride) k = Range(from, to, one) i = Add(start, k) flat = Reshape(h, all) "
)


def build_flat_lookup(stride, start):
    constants = f", int64 stride = {{{stride}}}, int64 from = {{{start}}}, int64 to = {{{start + 4}}}"
    return wrap_nodes(FLAT_ROW_INDICES + "y = Gather(flat, i)", "", "float[B,4]", constants + ", int64[1] all = {-1}")


def build_tuple_lookup(order):
    nodes = ROW_INDICES + f"ones = Shape(column) k = Expand(one, ones) i = Concat<axis=1>({order}) y = GatherND(h, i)"
    return wrap_nodes(nodes, result="float[B]")


INDEPENDENT = {
    "softmax in a row": wrap_nodes("y = Softmax<axis=1>(h)"),
    "batch last": wrap_nodes("y = Transpose(h)", result="float[8,B]"),
    "broadcast to the batch": wrap_nodes("ones = ConstantOfShape<value=float[1]{1}>(shape) y = Add(h, ones)"),
    "flattened and restored": wrap_nodes(
        "f = Reshape(h, all) g = Exp(f) y = Reshape(g, shape)", constants=", int64[1] all={-1}"
    ),
    "flat row lookup": build_flat_lookup(8, 2),
    "tuple row lookup": build_tuple_lookup("column, k"),
    "loop": wrap_nodes(
        """y = Loop<body = g(int64 i, bool c, float[B,8] v) => (bool d, float[B,8] u) {
            d = Identity(c) u = Tanh(v) }>(trips, , h)""",
        constants=", int64 trips = {2}",
    ),
}
DEPENDENT = {
    "Softmax 'y' may combine different rows": wrap_nodes("y = Softmax<axis=0>(h)"),
    "ReduceMax 'm' may combine different rows": wrap_nodes("m = ReduceMax(h) y = Sub(h, m)"),
    "CumSum 'y' may combine different rows": wrap_nodes("y = CumSum(h, zero)"),
    "MatMul 'y' may combine different rows": wrap_nodes("t = Transpose(h) y = MatMul(h, t)", result="float[B,B]"),
    "Concat 'y' may combine different rows": wrap_nodes("y = Concat<axis=0>(h, h)", result="float[N,8]"),
    "Trilu 'y' may combine different rows": wrap_nodes("y = Trilu(h)"),
    "Gather 'y' may combine different rows": wrap_nodes("y = Gather(h, first)", result="float[1,8]"),
    "Cast 'n' takes the number of rows": wrap_nodes("n = Cast<to=1>(rows) y = Div(h, n)"),
    "Cast 'f' depends on the index of each row": wrap_nodes(ROW_INDICES + "f = Cast<to=1>(column) y = Add(h, f)"),
    "Gather 'y' depends on the index of each row": build_flat_lookup(4, 0),
    "Add 'i' depends on the index of each row": build_flat_lookup(8, -2),
    "Concat 'i' depends on the index of each row": build_tuple_lookup("k, column"),
    "the value 'y' takes the number of rows": wrap_nodes("k = ArgMax(w1) y = Identity(rows)", result="int64"),
    "Loop 'y' takes the number of rows": INDEPENDENT["loop"].replace("(trips,", "(rows,"),
    "the output 'y' has the batch merged": wrap_nodes("y = Reshape(h, all)", "", "float[N]", ", int64[1] all = {-1}"),
}


@pytest.mark.parametrize("text", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows_are_split(run_sizes, text):
    partition_and_check(text, mesh="pp=2", feeds=[{"B": 5}], micro_batches=2, cuts=["a"])
    assert set(run_sizes) == {3, 2}


@pytest.mark.parametrize("reason", DEPENDENT)
def test_dependent_rows_are_not_split_and_reason_is_reported(run_sizes, reason):
    parts = partition_and_check(DEPENDENT[reason], mesh="pp=2", feeds=[{"B": 5}], micro_batches=2)
    assert set(run_sizes) <= {5}
    assert f"none: the rows of the batch are not known to be independent, since {reason}" in str(parts.summary)


def test_other_reasons_for_no_micro_batches():
    def get_reason(model, mesh="pp=2", **options):
        return ap.partition(model, mesh, **options).summary.pipeline.no_micro_batches

    assert "no batch of dynamic size" in get_reason(parse_test_model(build_chain(2, batch=4)))
    assert "draws random numbers" in get_reason(parse_test_model(wrap_nodes("r = RandomUniformLike(h) y = Add(h, r)")))
    assert "more than one mesh axis" in get_reason(
        parse_test_model(build_chain(2)), "pp=2,x=2,y=2", shardings={"h0": "x+y,_"}
    )
    tied = transformer.build(layers=4, width=32, vocabulary=600, positions=16, tied=True)
    assert "waits for a later one, which --objective throughput avoids" in get_reason(tied)
    assert get_reason(tied, objective="throughput") is None


def test_decoder_with_micro_batches_on_three_axes():
    model = transformer.build(width=32, cache=True, rotary=True, gemm=True)
    parts = ap.partition(model, "2x2x2", objective="throughput", micro_batches=2)
    assert parts.summary.pipeline.no_micro_batches is None
    assert_matches_reference(model, parts, [transformer.build_feeds(model, batch=5, past=2)])


def test_worker_processes_run_consecutive_steps(tmp_path):
    model = parse_test_model(build_chain(2, width=64))
    ap.partition(model, "pp=2", micro_batches=12).save(tmp_path)
    with ap.Session(tmp_path, threads=1) as session:
        for rows in (4000, 5):
            feeds = {"h0": np.random.default_rng(rows).standard_normal((rows, 64), np.float32)}
            assert_same(session.run(None, feeds)[0], run_reference_model(model, feeds)["h2"])


def test_cache_stays_on_its_stage_across_micro_batched_steps(tmp_path):
    model = transformer.build(width=32, cache=True)
    ap.partition(model, "pp=2", micro_batches=2).save(tmp_path)
    feeds = transformer.build_feeds(model, batch=3, length=4)
    feeds["attention_mask"][:] = 1
    with ap.Session(tmp_path, threads=1) as session:
        state = session.tie({"present.*": "past_key_values.*"})
        start = {name: feeds[name][:, :3] for name in ("input_ids", "attention_mask", "position_ids")}
        state.run(None, feeds | start)
        last = {name: feeds[name][:, 3:] for name in ("input_ids", "position_ids")}
        (logits,) = state.run(None, last | {"attention_mask": feeds["attention_mask"]})
    assert_same(logits, run_reference_model(model, feeds)["logits"][:, 3:])
