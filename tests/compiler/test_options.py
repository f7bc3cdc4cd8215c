"""Validation of `CompileOptions`, and the retry of a training step with other options."""

import pytest

import autoparallel as ap
from autoparallel.compiler.options import CompileOptions
from autoparallel.errors import InputError
from tests.support.graphs import parse_test_model

LAYERS = " ".join(f"m{index} = MatMul(h{index}, w{index})  h{index + 1} = Tanh(m{index})" for index in range(12))
WEIGHTS = ", ".join(f"float[16,16] w{index}" for index in range(12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a mesh"),
        ({"mesh": 2, "devices": 2}, "either a mesh"),
        ({"devices": 0}, "devices must be an integer from 1 to .*, got 0"),
        ({"devices": 2, "plan": "propagate"}, "needs --mesh"),
        ({"mesh": 2, "plan": "fast"}, "plan must be auto or propagate, got 'fast'"),
    ],
)
def test_invalid_options_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        CompileOptions(**arguments)


def test_retry_with_recomputation_keeps_options_given_as_iterators():
    model = parse_test_model(f"(float[4096,16] h0, {WEIGHTS}) => (float[4096,16] h12) {{ {LAYERS} }}")
    peak_bytes = ap.partition(model, 1, train="mse:h12", freeze=["w0"], plan_only=True).summary.peak_bytes
    parts = ap.partition(model, 1, train="mse:h12", freeze=iter(["w0"]), memory_limit=int(0.9 * peak_bytes))
    assert "recompute" in parts.applied_passes
    assert "w0" not in {parameter.weight.name for parameter in parts.context.program.training_step.parameters}


def test_invalid_memory_limit_is_rejected_before_the_model_is_read(tmp_path):
    with pytest.raises(InputError, match="the memory limit"):
        ap.partition(tmp_path / "missing.onnx", 2, memory_limit="lots")


def test_names_may_be_the_keys_of_a_mapping():
    model = parse_test_model(f"(float[4,16] h0, {WEIGHTS}) => (float[4,16] h12) {{ {LAYERS} }}")
    parts = ap.partition(model, 1, train="mse:h12", trainable={"w3": None}, plan_only=True)
    assert [parameter.weight.name for parameter in parts.context.program.training_step.parameters] == ["w3"]
