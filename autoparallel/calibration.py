"""Measures this machine as a cluster of CPU ranks.

Each figure comes from a small model that is partitioned and run like any other, so it is what ONNX Runtime's kernels
and the executor achieve, not the hardware's peak. Two ranks run at once, since ranks share memory and caches.
"""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autoparallel.cluster import Cluster, Device, Link
from autoparallel.compiler import partition
from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.runtime import Session

WIDTH = 1024
ROWS = 128
MATMUL_COUNT = 64
"""Together they exceed the CPU caches, as a model's weights do."""
CHANNELS = 128
REPEAT_COUNT = 50
_ROW_BYTES = 4 * WIDTH
# The number of tensors that each op reads or writes. ONNX Runtime fuses no two of them.
_LIGHT_OPS = {"Add": 3, "Softmax": 2, "Mul": 3, "Neg": 2, "Sub": 3, "Relu": 2}

type _Timer = Callable[[int], float]


def calibrate(threads: int = 1, seconds: float = 1, progress: ProgressCallback = lambda step: None) -> Cluster:
    """Return this machine as a cluster of ranks with `threads` threads each. Each probe is timed for `seconds`."""

    @contextmanager
    def open_probe(description: str, model: onnx.ModelProto, layouts: Mapping[str, str]) -> Iterator[_Timer]:
        progress(f"Measuring {description}")
        with tempfile.TemporaryDirectory() as directory:
            partition(model, "x=2", shardings={"a": "x,_", **layouts}, plan="propagate").save(directory)
            with Session(directory, threads=threads) as session:
                yield lambda rows: _measure_median_step(session, rows, seconds)

    with open_probe("an empty step", _build_chain([]), {}) as time_step:
        empty = {rows: time_step(rows) for rows in (1, ROWS)}

    def measure_op_time(time_step: _Timer) -> tuple[float, float]:
        """Return the time that the ops add to an empty step, for 1 row and for `ROWS`. It is positive despite noise."""
        one_row, many_rows = (max(time_step(rows) - base, base / 100) for rows, base in empty.items())
        return one_row, max(many_rows, 1.01 * one_row)

    with open_probe("light ops", _build_chain([*_LIGHT_OPS] * REPEAT_COUNT), {}) as time_step:
        one_row, many_rows = measure_op_time(time_step)
    op_latency = one_row / (REPEAT_COUNT * len(_LIGHT_OPS))
    cache_bandwidth = REPEAT_COUNT * sum(_LIGHT_OPS.values()) * (ROWS - 1) * _ROW_BYTES / (many_rows - one_row)

    with open_probe("matrix products", _build_chain(["MatMul"] * MATMUL_COUNT), {}) as time_step:
        one_row, many_rows = measure_op_time(time_step)
    per_row = (many_rows - one_row) / (ROWS - 1)
    memory_bandwidth = MATMUL_COUNT * WIDTH * _ROW_BYTES / max(one_row - per_row, one_row / 2)
    flops = MATMUL_COUNT * 2 * WIDTH**2 / per_row

    with open_probe("convolutions", _build_convolutions(), {}) as time_step:
        flops_conv = REPEAT_COUNT * 2 * 9 * CHANNELS * ROWS * WIDTH / time_step(ROWS)

    with open_probe("local sums", _build_reductions(axis=1), {}) as time_step:
        local_times = measure_op_time(time_step)
    with open_probe("collectives", _build_reductions(axis=0), {"s*": "_,_,_"}) as time_step:
        times = zip(measure_op_time(time_step), local_times)
    one_row, many_rows = (max(total - local, total / 10) / REPEAT_COUNT for total, local in times)
    transfer_time = max(many_rows - one_row, many_rows / 10)
    link = Link((ROWS - 1) * _ROW_BYTES / transfer_time, one_row)

    count = max((os.process_cpu_count() or 1) // threads, 2)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / count
    device = Device(flops, flops, flops_conv, memory_bandwidth, cache_bandwidth, math.inf, memory, op_latency, empty[1])
    return Cluster(((device, count),), inside=link)


def _measure_median_step(session: Session, rows: int, seconds: float) -> float:
    """Return the median time of a step with `rows` rows on each rank."""
    feeds = {"a": np.random.default_rng(0).random((2, rows * WIDTH), np.float32)}
    session.run(None, feeds)
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _build_chain(op_types: Sequence[str]) -> onnx.ModelProto:
    """Return a model in which each op reads the previous one, and each MatMul has its own weight."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for index, op_type in enumerate(op_types):
        inputs = [f"h{index}", "h0"][: _LIGHT_OPS.get(op_type, 2) - 1]
        if op_type == "MatMul":
            weight = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * math.sqrt(12 / WIDTH)
            weights.append(numpy_helper.from_array(weight, f"w{index}"))
            inputs.append(f"w{index}")
        nodes.append(helper.make_node(op_type, inputs, [f"h{index + 1}"]))
    return _build_model(nodes, weights, f"h{len(nodes)}")


def _build_convolutions() -> onnx.ModelProto:
    """Return a chain of Conv nodes, whose CPU kernels come closer to the peak FLOP rate than MatMul's."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for index in range(REPEAT_COUNT):
        weight = (rng.random((CHANNELS, CHANNELS, 3, 3), np.float32) - 0.5) * math.sqrt(12 / (9 * CHANNELS))
        weights.append(numpy_helper.from_array(weight, f"w{index}"))
        nodes.append(helper.make_node("Conv", [f"h{index}", f"w{index}"], [f"h{index + 1}"], pads=[1] * 4))
    return _build_model(nodes, weights, f"h{REPEAT_COUNT}", (CHANNELS, -1, 32))


def _build_reductions(axis: int) -> onnx.ModelProto:
    """Return a chain of sums. The kernels' work is the same for either `axis`, but only axis 0 is sharded."""
    nodes = []
    for index in range(REPEAT_COUNT):
        nodes.append(helper.make_node("ReduceSum", [f"h{index}"], [f"s{index}"], axes=[axis]))
        nodes.append(helper.make_node("Sub", ["h0", f"s{index}"], [f"h{index + 1}"]))
    return _build_model(nodes, [], f"h{REPEAT_COUNT}", (1, -1))


def _build_model(
    nodes: list[onnx.NodeProto], weights: list[TensorProto], output_name: str, row_shape: Sequence[int] = (-1, WIDTH)
) -> onnx.ModelProto:
    """Return a model whose input has one row for each rank. `h0` is that input with each row in `row_shape`."""
    shape = numpy_helper.from_array(np.array([2, *row_shape]), "target")
    reshape = helper.make_node("Reshape", ["a", "target"], ["h0"])
    nodes = [reshape, *nodes, helper.make_node("Abs", [output_name], ["out"])]
    inputs = [helper.make_tensor_value_info("a", TensorProto.FLOAT, [2, "elements"])]
    outputs = [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "probe", inputs, outputs, [shape, *weights])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
