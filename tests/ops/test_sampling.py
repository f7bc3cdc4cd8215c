import pytest

from tests.support.graphs import parse_test_model, partition_and_check

SIZES = "l = Shape<end=2>(a)  r = Shape<start=2>(b)  s = Concat<axis=0>(l, r)"


def test_resize_sizes_come_from_earlier_segment():
    text = f"""(float[B,4,H,W] a, float[B,4,P,Q] b) => (float[] o) {{ {SIZES}
        e = Expand(b, s)  m = ReduceMax(e)  x = Add(a, m)  o = Resize(x, , , s) }}"""
    partition_and_check(
        parse_test_model(text, 18),
        "a=x,_,_,_ b=x,_,_,_",
        feeds=[{"B": n, "H": 2, "W": 3, "P": 4, "Q": 5} for n in (1, 3)],
    )


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
def test_resize_sizes_come_from_branch_with_collective(mesh):
    text = f"""(float[B,4,H,W] a, float[B,4,P,Q] b, bool c) => (float[] o) {{ {SIZES}
        t = If(c) <then_branch = yes () => (int64[4] p) {{ m = ReduceMax<keepdims=0>(b)  z = Sub(m, m)
            i = Cast<to=7>(z)  p = Add(s, i) }}, else_branch = no () => (int64[4] q) {{ q = Abs(s) }}>
        o = Resize(a, , , t) }}"""
    partition_and_check(
        parse_test_model(text, 18),
        "b=dp,_,_,_" * (mesh == "dp=2"),
        mesh,
        [{"B": 3, "H": 2, "W": 3, "P": 4, "Q": 5, "c": True}],
    )
