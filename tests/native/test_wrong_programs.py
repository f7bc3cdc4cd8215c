"""An op rejects a rank program with a wrong group, root or size. The sanitizer detects any invalid memory access."""

import numpy as np
import pytest

from autoparallel.errors import AutoParallelError
from tests.support.executors import get_running_job, run_programs
from tests.support.programs import add_startup_programs, assert_same, make_numbers, parse_program

pytestmark = pytest.mark.parametrize("kind", ["sanitized", "nccl"])
X = make_numbers(4, 6)
SUM = 'AllReduce<group=[0,1], op="sum">(x)'


def build_program(node, **sizes):
    constants = {name: np.array(extents, np.int64) for name, extents in sizes.items()}
    return parse_program(f"g (float[a,b] x) => (float[c,d] y) {{ y = @{node} }}", **constants)


def assert_fails(kind, programs, message, tensors=(X, X)):
    with pytest.raises(AutoParallelError, match=message):
        run_programs(kind, programs, [{"x": x} for x in tensors], "pp=2")


@pytest.mark.parametrize("op", ["AllGather<", "ReduceScatter<", "Scatter<root=0, ", "Gather<root=0, "])
@pytest.mark.parametrize(
    ("axis", "sizes", "message"),
    [
        (1, [6], "not one extent for each of 2 members"),
        (1, [3, 3, 0], "not one extent for each of 2 members"),
        (1, [7, -1], "not one extent for each of 2 members"),
        (1, [2**62, 2**62], "not one extent for each of 2 members"),
        (1, [6, 5000], r"has the shape \[4, 6\], but the sizes give 500"),
        (2, [3, 3], "2 dims, so it has no axis 2"),
        (-(2**40), [3, 3], "no axis -1099511627776"),
    ],
)
def test_wrong_sizes_or_axis(kind, op, axis, sizes, message):
    assert_fails(
        kind, add_startup_programs([build_program(f"{op}group=[0,1], axis={axis}>(x, s)", s=sizes)] * 2), message
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("Broadcast<group=[0,1], root=2>(x)", None, "the root, rank 2, is not in the group"),
        ("Scatter<group=[0,1], root=-1, axis=0>(x, s)", None, "the root, rank -1, is not in the group"),
        ("Broadcast<group=[0,1], root=0>(x)", "Broadcast<group=[0,1], root=1>(x)", "has a different root"),
        (SUM, "Broadcast<group=[0,1], root=0>(x)", "is in a different collective"),
        ("ReduceScatter<group=[0,1], axis=0>(x, s)", "ReduceScatter<group=[0,1], axis=0>(x, t)", "has different sizes"),
    ],
)
def test_members_that_disagree_and_wrong_roots(kind, first, second, message):
    assert_fails(
        kind,
        add_startup_programs([build_program(node, s=[2, 2], t=[1, 3]) for node in (first, second or first)]),
        message,
    )


def test_tensors_that_differ_leave_the_group_usable(kind):
    programs = add_startup_programs([build_program(SUM)] * 2)
    for other in (make_numbers(4, 5000), make_numbers(6, 4), make_numbers(0, 6)):
        assert_fails(kind, programs, "Rank 0 failed.*is incompatible with rank 0's \\[4, 6\\]", (X, other))
        assert get_running_job(kind, 2)
    assert_same(run_programs(kind, programs, [{"x": X}] * 2), [{"y": 2 * X}] * 2)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('AllReduce<group=[0,7], op="sum">(x)', "creates no such group"),
        ('AllReduce<group=[0,1,1], op="sum">(x)', "creates no such group"),
        ("Recv<group=[-3,0]>()", "the rank -3, but the job has 2 ranks"),
        ("Recv<group=[0,0]>()", "the rank 0 twice"),
        ("Recv<group=[0]>()", "not a source and a destination"),
    ],
)
def test_wrong_groups(kind, node, message):
    ((_, startup),) = add_startup_programs([build_program(SUM)])
    assert_fails(kind, [(build_program(node), startup)] * 2, message)


def test_the_tensors_of_one_all_reduce_are_compared_one_by_one(kind):
    text = 'g (float[a] x, float[b] y) => (float[a] s, float[b] t) { s, t = @AllReduce<group=[0,1], op="sum">(x, y) }'
    feeds = [{"x": make_numbers(1 + rank), "y": make_numbers(2 - rank)} for rank in range(2)]
    with pytest.raises(AutoParallelError, match="has different sizes"):
        run_programs(kind, add_startup_programs([parse_program(text)] * 2), feeds)


def test_ranks_whose_files_create_different_groups(kind):
    programs = [
        *add_startup_programs([build_program(SUM)]),
        *add_startup_programs([build_program(SUM.replace("0,1", "1,0"))]),
    ]
    assert_fails(kind, programs, "ranks 0 and 1 create different groups")
