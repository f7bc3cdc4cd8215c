"""The conformance checks for every backend of ProcessGroup. Each runs on every rank, for any world size.

Run as a script under a launcher, it runs all checks on the backend that its argument names.
"""

import sys
import time

import ml_dtypes
import numpy as np
from numpy.testing import assert_raises_regex

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import ProcessGroup

ORACLES = {"sum": np.sum, "max": np.max, "min": np.min, "prod": np.prod}
NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NARROW += ["float4_e2m1fn", "int4", "uint4", "int2", "uint2"]
TYPES = [*map(np.dtype, NUMBERS), *(np.dtype(getattr(ml_dtypes, name)) for name in NARROW)]
LARGE = 70_001  # above MPI's eager limit and the threshold of the two-round all-reduce


@np.errstate(invalid="ignore")  # one type has no zero, and converts it to NaN
def make_sample(shape, dtype="f4", seed=0):
    """Return the same array on every rank. Sums and products of a few of its elements are exact."""
    full = np.random.default_rng(seed).integers(0, 4, shape)
    return full.astype(str).astype(object) if dtype is object else full.astype("f4").astype(dtype)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tolist() == expected.tolist() if expected.dtype == object else actual.tobytes() == expected.tobytes()


@np.errstate(invalid="ignore")
def compute_reduction(terms, op):
    wide = terms.astype("f4") if terms.dtype.name in NARROW else terms
    return np.asarray(ORACLES[op](wide, axis=0)).astype(terms.dtype)


def make_uneven_sizes(size):
    """Return `size` uneven extents. If `size` is above 1, one of them is 0."""
    return [(2 + 2 * index) % 4 + index // 2 for index in range(size)]


def split_by_sizes(full, sizes, axis):
    return np.split(full, np.cumsum(sizes)[:-1], axis)


def check_reduction_types(group):
    for number, dtype in enumerate(TYPES):
        for op in ORACLES if dtype.name in ("bool", "int64", "float32") else [[*ORACLES][number % 4]]:
            terms = make_sample((group.size, 2, 3), dtype, number)
            assert_identical(group.all_reduce(terms[group.index], op).wait(), compute_reduction(terms, op))


def check_reduction_shapes(group):
    for shape in [(), (0, 2), (LARGE,)]:
        terms = make_sample((group.size, *shape))
        local = terms[group.index, ...].copy()
        local.flags.writeable = False
        for sync_op in (True, False):
            assert_identical(group.all_reduce(local, sync_op=sync_op).wait(), compute_reduction(terms, "sum"))
    terms = make_sample((group.size, 3, 4))
    assert_identical(group.all_reduce(terms[group.index].T[::2]).wait(), compute_reduction(terms, "sum").T[::2].copy())


def check_bitwise_agreement(group):
    terms = np.random.default_rng(0).standard_normal((group.size, 9), np.float32)
    np.fill_diagonal(terms, np.nan)
    for op in ORACLES:
        result = group.all_reduce(terms[group.index], op).wait()
        assert np.isnan(result).tolist() == [index < group.size for index in range(9)]
        assert_identical(group.all_gather(result[None]).wait(), np.stack([result] * group.size))


def check_coalesced_all_reduce(group):
    terms = [make_sample((group.size, *shape), seed=len(shape)) for shape in [(2, 3), (), (0,), (5,)]]
    results = group.all_reduce([term[group.index, ...] for term in terms], "max").wait()
    for actual, term in zip(results, terms, strict=True):
        assert_identical(actual, compute_reduction(term, "max"))


def check_reduce_scatter(group):
    sizes = make_uneven_sizes(group.size)
    terms = make_sample((group.size, 2, sum(sizes)))
    local, total = terms[group.index], terms.sum(0)
    assert_identical(group.reduce_scatter(local, "sum", -1, sizes).wait(), split_by_sizes(total, sizes, 1)[group.index])
    assert_identical(group.reduce_scatter(local).wait(), np.array_split(total, group.size)[group.index])


def check_transfer_types(group):
    sizes = make_uneven_sizes(group.size)
    for number, dtype in enumerate([*TYPES, object]):
        full, root = make_sample((2, sum(sizes)), dtype, number), group.ranks[number % group.size]
        local = split_by_sizes(full, sizes, 1)[group.index]
        tasks = [
            (group.all_gather(local, 1, sizes, sync_op=False), full),
            (group.broadcast(full if group.rank == root else None, root, sync_op=False), full),
            (group.scatter(full if group.rank == root else None, root, 1, sizes, sync_op=False), local),
        ]
        gathering = group.gather(local, root, 1)
        for task, expected in [*tasks, (gathering, full)] if group.rank == root else tasks:
            assert_identical(task.wait(), expected)


def check_all_roots(group):
    sizes = make_uneven_sizes(group.size)
    for root in group.ranks:
        full = make_sample((sum(sizes), LARGE), seed=root)
        local, root_value = split_by_sizes(full, sizes, 0)[group.index], full if group.rank == root else None
        assert_identical(group.broadcast(root_value, root).wait(), full)
        assert_identical(group.scatter(root_value, root, 0, sizes).wait(), local)
        assert_identical(group.scatter(root_value, root, 1).wait(), np.array_split(full, group.size, 1)[group.index])
        for known_sizes in (sizes, None):
            actual = group.gather(local, root, 0, known_sizes).wait()
            assert actual is None if group.rank != root else actual.tobytes() == full.tobytes()


def check_uneven_shards(group):
    heights = make_uneven_sizes(group.size)
    for full in (make_sample((sum(heights), 3)), make_sample((sum(heights), 3), object)):
        rows, columns = split_by_sizes(full, heights, 0), np.array_split(full, group.size, 1)
        widths = [column.shape[1] for column in columns]
        for split, concat in ((widths, heights), (None, None)):
            assert_identical(group.all_gather(rows[group.index], 0, concat).wait(), full)
            assert_identical(group.all_gather(columns[group.index], -1, split).wait(), full)
            assert_identical(group.all_to_all(rows[group.index], 1, split, 0, concat).wait(), columns[group.index])


def check_message_order(group):
    if group.size == 1:
        return
    next_rank, previous_rank = group.ranks[(group.index + 1) % group.size], group.ranks[group.index - 1]
    shapes = [(LARGE,), (), (0, 3), *[(2,)] * 12]
    for shape in shapes:
        sent = np.asarray(make_sample(shape, seed=group.rank))
        group.send(sent, next_rank)
        sent[...] = -1
    group.barrier()
    tasks = [group.receive(previous_rank, sync_op=False) for _ in shapes]
    for task, shape in reversed(list(zip(tasks, shapes))):
        assert_identical(task.wait(), np.asarray(make_sample(shape, seed=previous_rank)))


def check_wait_order(group):
    terms = [make_sample((group.size, LARGE), seed=seed) for seed in range(3)]
    tasks = [(group.all_reduce(term[group.index], sync_op=False), term.sum(0)) for term in terms]
    tasks += [(group.all_gather(term[group.index, None], sync_op=False), term) for term in terms]
    for task, expected in tasks[group.index :] + tasks[: group.index]:
        assert_identical(task.wait(), expected)
        assert task.is_completed()
        assert task.wait() is task.wait()


def check_task_completion(group):
    last = group.ranks[-1]
    if group.rank == last:
        for rank in group.ranks[:-1]:
            group.receive(rank)
    tasks = [group.barrier(sync_op=False), group.all_gather(np.array([group.rank]), sync_op=False)]
    if group.rank != last:
        assert not any(task.is_completed() for task in tasks)
        group.send(None, last)
    while not all(task.is_completed() for task in tasks):
        time.sleep(0.001)
    assert_identical(tasks[1].wait(), np.array(group.ranks))


def check_group_isolation(group):
    duplicate = group.new_group(group.ranks)
    calls = [(group, 1), (duplicate, 10)][:: 1 if group.index % 2 else -1]
    tasks = [(subgroup.all_reduce(np.array(term), sync_op=False), term) for subgroup, term in calls]
    assert all(task.wait() == term * group.size for task, term in tasks)


def check_invalid_arguments(group):
    x, root = make_sample(2), group.ranks[0]
    calls = dict.fromkeys(["all_reduce", "all_gather", "reduce_scatter", "all_to_all"], (x,))
    calls |= dict.fromkeys(["broadcast", "scatter", "gather"], (x, root)) | {"barrier": ()}
    if group.size > 1:
        calls |= {"send": (x, group.ranks[group.index - 1]), "receive": (group.ranks[group.index - 1],)}
    for name, arguments in calls.items():
        with assert_raises_regex(InputError, "no compute stream"):
            getattr(group, name)(*arguments, use_calc_stream=True)
    assert_raises_regex(InputError, "no reduction 'mean'", group.all_reduce, x, "mean")
    assert_raises_regex(InputError, "Rank 99 is not in the group", group.gather, x, 99)
    assert_raises_regex(InputError, "itself", group.send, x, group.rank)
    assert_raises_regex(InputError, "not distinct members", group.new_group, [root, root])
    assert_raises_regex(AutoParallelError, "strings", group.all_reduce, make_sample(2, object))
    assert_raises_regex(AutoParallelError, "one type", group.all_reduce, [x, x.astype("f8")])
    assert_raises_regex(AutoParallelError, "sizes give 3", group.all_gather, x, 0, [3] * group.size)
    assert_raises_regex(AutoParallelError, "one extent for each", group.all_gather, x, 0, [2] * (group.size + 1))
    assert_identical(group.all_reduce(x).wait(), x * group.size)


CHECKS = [
    check_reduction_types,
    check_reduction_shapes,
    check_bitwise_agreement,
    check_coalesced_all_reduce,
    check_reduce_scatter,
    check_transfer_types,
    check_all_roots,
    check_uneven_shards,
    check_message_order,
    check_wait_order,
    check_task_completion,
    check_group_isolation,
    check_invalid_arguments,
]


def run_checks(world, checks=CHECKS):
    """Run `checks` on all ranks, and then on a group of each smaller size whose members are in reverse order."""
    subsets = [world.ranks[::-1][count % 2 :][:count] for count in range(1, world.size)]
    for group in filter(None, [world, *map(world.new_group, subsets)]):
        for check in checks:
            check(group)
    return world.rank


if __name__ == "__main__":
    with ProcessGroup.join(sys.argv[1]) as world_group:
        passed = world_group.gather(np.array([run_checks(world_group)]), 0).wait()
    if passed is not None:
        print("passed on", *passed)
