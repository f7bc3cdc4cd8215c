import pytest

from tests.support.graphs import count_collectives, parse_test_model, partition_and_check

SCALES = [(2, 1.5), (0.6, 0.75), (1, 0.6), (2, 0.6)]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", SCALES)
def test_upgraded_resize_of_opset_10_selects_the_same_pixels(mode, scales):
    text = f'(float[1,2,4,5] x, float[4] w) => (y) {{ y = Resize<mode="{mode}">(x, w) }}'
    parts = partition_and_check(parse_test_model(text, 10, w=[1, 1, *scales]), "x=_,x,_,_")
    assert not count_collectives(parts) or scales == (2, 0.6)


def test_upgraded_resize_with_dynamic_scales_selects_the_same_pixels():
    model = parse_test_model("(float[1,2,4,5] x, float[4] s) => (y) { y = Resize(x, s) }", 10)
    partition_and_check(model, "x=_,x,_,_", feeds=[{"s": [1, 1, *scales]} for scales in SCALES])


@pytest.mark.parametrize("dtype", ["float16", "float"])
@pytest.mark.parametrize("op", ["Clip<min=0.1, max=0.6>", "Pad<pads=[1,2], value=2.5>"])
def test_an_attribute_that_becomes_an_input_takes_the_type_of_the_data(dtype, op):
    partition_and_check(parse_test_model(f"({dtype}[6] x) => (y) {{ a = Neg(x) y = {op}(a) }}", 9), "x=x")
