import numpy as np
import pytest

from autoparallel.errors import escape_control_characters, format_error, suggest_name
from tests.support.graphs import parse_test_model, run_reference_model


def test_onnx_runtime_error_is_quoted_verbatim():
    model = parse_test_model("(float[?,?] a) => (o) { [product] o = MatMul(a, a) }")
    with pytest.raises(Exception, match=r"'product'.*dimension mismatch") as caught:
        run_reference_model(model, {"a": np.ones((2, 3), np.float32)})
    assert format_error(caught.value) == str(caught.value).strip()


def test_stack_trace_is_removed():
    assert format_error(RuntimeError("Bad input.\nStacktrace:\n frame 0\n frame 1")) == "Bad input."


def test_error_without_message_is_named_by_type():
    assert format_error(MemoryError()) == "MemoryError"


def test_closest_name_is_suggested():
    assert suggest_name("logit", ["logits", "present"]) == "Did you mean 'logits'?"
    assert suggest_name("zzz", ["logits", "present"]) == "Valid names: 'logits', 'present'."


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[31m\nb") == "a\\x1b[31m\nb"
