import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN
from autoparallel.ir.schemas import barrier_devices
from autoparallel.runtime import run_ranks_in_process
from autoparallel.runtime.collectives import threads
from tests.support.executors import run_output_directory
from tests.support.programs import (
    add_startup_programs,
    assert_same,
    make_numbers,
    make_pipeline_case,
    parse_program,
    write_pipeline,
)


def run_in_segments(mains, feeds):
    return run_ranks_in_process(add_startup_programs(mains), feeds)


@pytest.mark.parametrize("sync", [0, 1])
@pytest.mark.parametrize("root", [0, 1, 2])
def test_scatter_and_gather_with_ragged_and_empty_shards(run, root, sync):
    attributes = f"group=[2,0,1], axis=1, root={root}, sync_op={sync}"
    text = f"""g (float[a,b] x) => (float[2,c] piece, float[2,d] whole) {{
        piece = @Scatter<{attributes}>(x, sizes)
        turned = Neg(piece)
        whole = @Gather<{attributes}>(turned, sizes)
    }}"""
    x = make_numbers(2, 5)
    feeds = [{"x": x if rank == root else make_numbers(0, 0)} for rank in range(3)]
    for rank, actual in enumerate(run([parse_program(text, sizes=np.array([3, 0, 2]))] * 3, feeds)):
        shard = [x[:, :0], x[:, 3:], x[:, :3]][rank]
        assert_same(actual, {"piece": shard, "whole": -x if rank == root else x[:, :0]})


def test_an_all_reduce_of_several_tensors_is_one_message(monkeypatch):
    sent, send = [], threads._MessageBroker.send
    monkeypatch.setattr(
        threads._MessageBroker, "send", lambda broker, key, data: (sent.append(data.size), send(broker, key, data))
    )
    text = """g (float[2,3] a, float b) => (float[2,3] y, float t, float[0] u) {
        s, t, u = @AllReduce<group=[0,1], op="sum">(a, b, nothing)
        y = Neg(s)
    }"""
    a, b = make_numbers(2, 2, 3), make_numbers(2, seed=1)
    actual = run_in_segments(
        [parse_program(text, nothing=make_numbers(0))] * 2, [{"a": a[rank], "b": b[rank, ...]} for rank in range(2)]
    )
    assert_same(actual, [{"y": -a.sum(0), "t": np.asarray(b.sum()), "u": make_numbers(0)}] * 2)
    assert sent == [1, 1, 28, 28]  # the first two agree on the wire type of float16, at load


def test_barrier_forwards_inputs_without_copy_or_synchronization():
    text = "g (float[2] x, string[1] s) => (float[2] y, string[1] t) { y, t = @AsyncNetBarrier(x, s) }"
    feeds = {"x": make_numbers(2), "s": np.array(["a"], object)}
    actual, _ = run_in_segments([parse_program(text), parse_program("g () => () {}")], [feeds, {}])
    assert actual["y"] is feeds["x"]
    assert actual["t"] is feeds["s"]


@pytest.mark.parametrize("kind", ["segments", "native", "sanitized"])  # NCCL keeps all in the order of one stream
def test_an_asynchronous_collective_does_not_block_before_its_barrier(run):
    """Rank 1 joins the all-reduce only after it has received what rank 0 sends after starting it."""
    first = """g (float[2] x) => (float[2] y) {{
        r = @AllReduce<group=[0,1], op="sum", sync_op={}>(x)
        n = Neg(x)
        sent = @Send<group=[0,1]>(n)
        held, m = @AsyncNetBarrier(r, n)
        y = Mul(held, m)
    }}"""
    second = """g () => (float[2] y) <float[2] n> {
        n = @Recv<group=[0,1]>()
        a = Add(n, n)
        y = @AllReduce<group=[0,1], op="sum", sync_op=0>(a)
    }"""
    x = np.float32([1, 2])
    assert_same(run([parse_program(first.format(0)), parse_program(second)], [{"x": x}, {}]), [{"y": x * x}, {"y": -x}])
    with pytest.raises(AutoParallelError, match="will never send"):
        run_in_segments([parse_program(first.format(1)), parse_program(second)], [{"x": x}, {}])


def test_a_result_in_flight_may_be_captured_carried_or_returned_by_a_body(run):
    text = """g (int64 n, float[2] x) => (float[2] y) {
        outer = @AllReduce<group=[0,1], op="sum", sync_op=0>(x)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] carry) => (bool c, float[2] next) {
            both = Add(carry, outer)
            next = @AllReduce<group=[0,1], op="sum", sync_op=0>(both)
        }>
    }"""
    x = np.float32([1, 2])
    assert_same(run([parse_program(text)] * 2, [{"n": np.array(2), "x": x}] * 2), [{"y": 16 * x}] * 2)


def test_a_barrier_needs_an_output_for_each_input(run):
    with pytest.raises(AutoParallelError, match="as many outputs as inputs"):
        run([parse_program("g (float[2] x) => (float[2] y) { y = @AsyncNetBarrier(x, x) }")], [{"x": make_numbers(2)}])


@pytest.mark.parametrize(("cross_device", "devices"), [(0, [5, 5]), (1, [0, 1])])
def test_the_barriers_schema_infers_types_shapes_and_devices(cross_device, devices):
    text = f"""g (float[n,3] x, int64[2] i) => (float[n,3] y) {{
        a, b = @AsyncNetBarrier<cross_device={cross_device}>(x, i)
        y = Neg(a)
    }}"""
    inferred = onnx.shape_inference.infer_shapes(parse_program(text), strict_mode=True)
    onnx.checker.check_model(inferred)
    assert [value.type for value in inferred.graph.value_info] == [value.type for value in inferred.graph.input]
    assert onnx.defs.get_schema("AsyncNetBarrier", 1, DOMAIN).min_input == 1
    assert barrier_devices(ir.from_proto(inferred).graph[0], 5) == devices


@pytest.mark.parametrize(("iteration_count", "width"), [(0, 3), (1, 1), (40, 5)])
def test_stages_exchange_messages_in_loops_and_branches(kind, tmp_path, iteration_count, width):
    feeds, expected = make_pipeline_case(iteration_count, width)
    assert_same(run_output_directory(kind, write_pipeline(tmp_path), feeds), {"y": expected})
