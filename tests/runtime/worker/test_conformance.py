"""Every communication op on every executor, compared with numpy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.runtime.collectives.conformance import (
    LARGE,
    ORACLES,
    assert_identical,
    compute_reduction,
    make_sample,
    make_uneven_sizes,
    split_by_sizes,
)
from tests.support.executors import run_natively, run_programs
from tests.support.programs import add_startup_programs, parse_program

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int4", "uint4"]
TYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])]
TYPES += [np.dtype(getattr(ml_dtypes, name)) for name in NARROW]
GROUPS = {2: [[1, 0], [1]], 5: [[3, 1, 4, 0, 2], [4, 0, 2]]}  # by the size of the job; some ranks are in none


@pytest.fixture(
    params=[("segments", 2), ("segments", 5), ("native", 5), ("openmpi", 5)]
    + [(kind, size) for kind in ("sanitized", "nccl") for size in GROUPS],
    ids=lambda param: "-".join(map(str, param)),
)
def job(request):
    return Job(*request.param)


def format_declaration(name, array):
    element = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    return f"{element}{str(['?'] * array.ndim).replace(chr(39), '') if array.ndim else ''} {name}"


class Job:
    """Collects nodes, each with every member's input and expected result, and runs them as one program."""

    def __init__(self, kind, size):
        self.kind, self.groups = kind, GROUPS[size]
        self._lines, self._feeds, self._expected = ([make() for _ in range(size)] for make in (list, dict, dict))
        self._sizes, self._count = {}, 0

    def add(self, op_type, group, inputs, results, *sizes, **attributes):
        self._count += 1
        x, y = f"x{self._count}", f"y{self._count}"
        named = {f"sizes{self._count}_{index}": np.array(extents) for index, extents in enumerate(sizes)}
        self._sizes |= named
        attribute_text = ", ".join(
            f"{key}={value!r}".replace("'", '"') for key, value in {"group": group, **attributes}.items()
        )
        for rank, feed, result in zip(group, inputs, results):
            self._feeds[rank][x], self._expected[rank][y] = np.asarray(feed), np.asarray(result)
            self._lines[rank].append(f"{y} = @{op_type}<{attribute_text}>({', '.join([x, *named])})")

    def add_message(self, source, destination, value, sync_op):
        self._count += 1
        x, y, group = f"x{self._count}", f"y{self._count}", [source, destination]
        self._feeds[source][x] = self._expected[destination][y] = value
        self._lines[source].append(f"{y} = @Send<group={group}>({x})")
        self._lines[destination].append(f"{y} = @Recv<group={group}, sync_op={sync_op}>()")

    def check(self):
        mains = []
        for lines, feeds, expected_outputs in zip(self._lines, self._feeds, self._expected):
            inputs, outputs = (
                ", ".join(format_declaration(*item) for item in side.items()) for side in (feeds, expected_outputs)
            )
            mains.append(parse_program(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}", **self._sizes))
        if self.kind == "segments":
            results = run_programs(self.kind, add_startup_programs(mains), self._feeds)
        else:
            responses, results = zip(
                *run_natively(self.kind, add_startup_programs(mains), self._feeds, f"pp={len(mains)}")
            )
            assert any(response["nccl_calls"] for response in responses) == (self.kind == "nccl")
        for actual, expected_outputs in zip(results, self._expected):
            for name, expected in expected_outputs.items():
                assert_identical(actual[name], expected)


def add_all_transfers(job, group, full, axis, sync_op):
    """Add every non-reducing op. `full` is split into uneven shards along `axis`."""
    count, sizes, root = len(group), make_uneven_sizes(len(group)), group[-1]
    shards, empty = split_by_sizes(full, sizes, axis), full.take([], axis)
    rooted = {"root": root, "sync_op": sync_op}
    job.add("AllGather", group, shards, [full] * count, sizes, axis=axis, sync_op=sync_op)
    job.add("Gather", group, shards, [*[empty] * (count - 1), full], sizes, axis=axis, **rooted)
    job.add("Scatter", group, [*[empty] * (count - 1), full], shards, sizes, axis=axis, **rooted)
    job.add("Broadcast", group, [*[empty] * (count - 1), full], [full] * count, **rooted)
    other = (axis + 1) % full.ndim
    parts = np.array_split(full, count, other)
    extents = [part.shape[other] for part in parts]
    job.add("AllToAll", group, shards, parts, extents, sizes, split_axis=other, concat_axis=axis, sync_op=sync_op)
    if count > 1:
        job.add_message(group[0], root, full, sync_op)


def add_both_reductions(job, group, terms, op, axis, sizes, sync_op):
    total = compute_reduction(terms, op)
    job.add("AllReduce", group, terms, [total] * len(group), op=op, sync_op=sync_op)
    job.add("ReduceScatter", group, terms, split_by_sizes(total, sizes, axis), sizes, op=op, axis=axis, sync_op=sync_op)


def test_transfers_of_every_type(job):
    for group in job.groups:
        for number, dtype in enumerate(TYPES):
            add_all_transfers(
                job, group, make_sample((3, sum(make_uneven_sizes(len(group)))), dtype, number), 1, number % 2
            )
    job.check()


def test_transfers_along_every_axis_and_of_every_size(job):
    for group in job.groups:
        extent = sum(make_uneven_sizes(len(group)))
        for axis, shape in [(0, (extent, 4)), (1, (2, extent, 3)), (-1, (0, extent)), (-2, (extent, LARGE))]:
            for sync_op in (0, 1):
                add_all_transfers(job, group, make_sample(shape), axis, sync_op)
        full = make_sample((2, 2 * len(group)))
        job.add("AllGather", group, np.split(full, len(group), 1), [full] * len(group), [2] * len(group), axis=1)
    job.check()


def test_reductions_of_every_type(job):
    for group in job.groups:
        sizes = make_uneven_sizes(len(group))
        for number, dtype in enumerate(TYPES):
            for index, op in enumerate(ORACLES):
                terms = make_sample((len(group), 2, sum(sizes)), dtype, number)
                add_both_reductions(job, group, terms, op, 1, sizes, (number + index) % 2)
    job.check()


def test_reductions_of_every_shape(job):
    for group in job.groups:
        count = len(group)
        for sync_op in (0, 1):
            scalars = make_sample((count,))
            job.add("AllReduce", group, scalars, [scalars.sum()] * count, op="sum", sync_op=sync_op)
            for rest in [(), (0,), (LARGE,)]:
                for sizes in (make_uneven_sizes(count), [2] * count, [0] * count):
                    add_both_reductions(job, group, make_sample((count, sum(sizes), *rest)), "sum", 0, sizes, sync_op)
    job.check()


@pytest.mark.parametrize("op", ORACLES)
def test_members_agree_bit_for_bit(job, op):
    """Use terms whose sum depends on their order, and NaNs with different payloads."""
    group = job.groups[0]
    terms = np.random.default_rng(0).standard_normal((len(group), 3000)).astype(np.float32)
    for member in range(len(group)):
        terms[member].view(np.uint32)[[member, 10]] = 0x7FC00001 + member
    terms[0, 11], terms[-1, 11] = np.inf, -np.inf
    main = parse_program(f'g (float[n] x) => (float[n] y) {{ y = @AllReduce<group={group}, op="{op}">(x) }}')
    results = run_programs(job.kind, add_startup_programs([main] * len(group)), [{"x": term} for term in terms])
    assert len({actual["y"].tobytes() for actual in results}) == 1
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(results[0]["y"], ORACLES[op](terms, 0), atol=1e-5)


def test_every_half_precision_number_is_rounded_as_numpy_does(job):
    group = job.groups[0][:2]
    for dtype in (np.float16, ml_dtypes.bfloat16):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        values = values[np.isfinite(values.astype(np.float32))]
        terms = np.stack([values, np.random.default_rng(0).permutation(values)])
        with np.errstate(over="ignore"):
            for op in ("prod", "sum") if job.kind != "nccl" or dtype == np.float16 else ():
                wide = terms.astype(np.float32)
                expected = (wide[0] + wide[1] if op == "sum" else wide[0] * wide[1]).astype(dtype)
                job.add("AllReduce", group, terms, [expected] * 2, op=op)
    job.check()
