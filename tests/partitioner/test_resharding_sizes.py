"""The chunk lengths of a dynamic dim are computed by the same few nodes, whatever the size of the group."""

import pytest

from tests.support.graphs import count_collectives, partition_and_check

TEXT = "(float[B,S] a) => (float[N] y) { f = Constant <value = int64[1] {-1}> ()  r = Relu(a)  y = Reshape(r, f) }"
FEEDS = [{"B": rows, "S": 3} for rows in (1, 5, 6, 13)]


@pytest.mark.parametrize(("mesh", "layout"), [("x=5", "x"), ("x=2,y=3", "x+y"), ("x=2,y=3", "y+x")])
def test_uneven_shards_are_gathered(mesh, layout):
    parts = partition_and_check(TEXT, f"a={layout},_ r={layout},_ y=_", mesh, FEEDS)
    assert set(count_collectives(parts)) == {"AllGather"}


def test_node_count_does_not_grow_with_group_size():
    small, large = (partition_and_check(TEXT, "a=x,_ r=x,_ y=_", mesh, FEEDS[:1]) for mesh in ("x=3", "x=12"))
    assert len(small[1].main_block) == len(large[1].main_block)
