import numpy as np
import pytest

import autoparallel as ap
from autoparallel.sharding import assemble_shards, parse_size

MESH = ap.ProcessMesh("x=2,y=3")
B = parse_size("B")


def parse_layout(text, *shape):
    return ap.TensorDistAttr.parse(text, MESH, shape)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("4", "tp=4"), ("2x2", "dp=2,tp=2"), ("2x2x2", "pp=2,dp=2,tp=2"), ("x=2, y=3", "x=2,y=3"), (3, "tp=3")],
)
def test_parse_mesh(text, expected):
    assert str(ap.ProcessMesh(text)) == expected


def test_ranks_are_numbered_with_the_last_axis_fastest():
    assert MESH.get_coordinates(4) == {"x": 1, "y": 1}
    assert (MESH.get_group(4, ("y",)), MESH.get_group(4, ("x",))) == ((3, 4, 5), (1, 4))
    assert MESH.get_group(0, ("y", "x")) == (0, 3, 1, 4, 2, 5)


@pytest.mark.parametrize("size", [0, 1, 2, 5, 6, 13])
def test_two_axes_on_a_dim_are_nested_array_splits(size):
    array = np.arange(size)
    expected = [chunk for half in np.array_split(array, 2) for chunk in np.array_split(half, 3)]
    for layout in (parse_layout("x+y", size), parse_layout("x+y", B).bind({"B": size})):
        assert [layout.get_shard(array, rank).tolist() for rank in range(6)] == [chunk.tolist() for chunk in expected]


def test_a_factor_is_split_inside_each_block():
    layout, array = parse_layout("3*3:x*2", 18), np.arange(18)
    assert layout.get_shard(array, 0).tolist() == [0, 1, 2, 3, 6, 7, 8, 9, 12, 13, 14, 15]
    assert layout.get_shard(array, 3).tolist() == [4, 5, 10, 11, 16, 17]
    assert assemble_shards(
        layout, {rank: layout.get_shard(array, rank) for rank in layout.owner_ranks}, {}
    ).tolist() == list(array)


def test_layouts_are_equal_only_if_all_shards_are_equal():
    assert parse_layout("4:x*3", 12) == parse_layout("x", 12)
    assert parse_layout("3:x*4", 12) != parse_layout("x", 12)
    assert parse_layout("B:x*4", B * 4) != parse_layout("x", B * 4)
    assert parse_layout("2:x*3:y", 6) == parse_layout("x+y", 6)


@pytest.mark.parametrize("text", ["x,_", "_,3*5:y*2", "B:x*2,y", "y+x,_", "_,x sum(y)", "_,_ max(x+y)"])
def test_layout_text_round_trips(text):
    assert str(parse_layout(text, B * 2, 30)) == text


def test_dims_mapping_has_the_mesh_axis_of_each_dim():
    assert parse_layout("y,_,x", 4, 4, 4).dims_mapping == [1, -1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x", "each of 2 dims"),
        ("x,x", "axis x twice"),
        ("z,_", "no axis 'z'"),
        ("2*4:x,_", "multiply to 8"),
        ("?,_", "open"),
    ],
)
def test_invalid_layout_is_rejected(text, message):
    with pytest.raises(ap.AutoParallelError, match=message):
        parse_layout(text, 6, 4)
