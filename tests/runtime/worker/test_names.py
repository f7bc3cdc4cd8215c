"""The names of a source model's nodes and values have no effect on its results."""

import numpy as np
import pytest

import autoparallel as ap
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import run_in_process
from tests.support.graphs import count_collectives, parse_test_model, partition_and_check


@pytest.mark.parametrize("name", ["t/half", "t/half.1/started", "t/rounded_master"])
@pytest.mark.parametrize("is_sent", [False, True])
def test_value_name_does_not_force_rounding(name, is_sent):
    text = f'(float[4] a, float16[4] w) => (float16[4] y) {{ "{name}" = Cast<to=10>(a)  y = Mul("{name}", w) }}'
    options = {"mesh": "pp=2", "cuts": [name]} if is_sent else {"mesh": "1"}
    parts = partition_and_check(parse_test_model(text, w=np.full(4, 0.001)), feeds=[{"a": np.full(4, 1e5)}], **options)
    assert ("Send" in count_collectives(parts)) == is_sent


@pytest.mark.parametrize("name", ["t/added/Cast", "t/widening/Cast"])
def test_node_name_does_not_prevent_rounding(name):
    model = parse_test_model("(float[4] a) => (float[4] y) { t = Cast<to=10>(a)  u = Transpose(t)  y = Cast<to=1>(u) }")
    model.graph.node[0].name = name
    partition_and_check(model, mesh="1", feeds=[{"a": np.full(4, 2049)}])


def test_node_name_does_not_make_a_failure_an_assumption_error(tmp_path):
    model = parse_test_model("(float[4] a, int64[1] i) => (float[?] y) { y = Reshape(a, i) }")
    model.graph.node[0].name = "the plan assumes <<nothing>>"
    ap.partition(model, "1").save(tmp_path)
    with pytest.raises(AutoParallelError, match=r"Rank 0 failed: .*Reshape") as raised:
        run_in_process(tmp_path, {"a": np.zeros(4, np.float32), "i": np.array([9])})
    assert not isinstance(raised.value, InputError)
