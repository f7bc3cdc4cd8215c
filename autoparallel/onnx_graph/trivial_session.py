"""A minimal ONNX Runtime session, for code that needs a real session object."""

from functools import cache
from typing import Any

_MODEL_TEXT = '<ir_version: 7, opset_import: ["": 13]> trivial (bool[1] x) => (bool[1] y) { y = Not(x) }'


@cache
def get_trivial_session() -> Any:
    """Return the cached session. ONNX Runtime is imported on the first call."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = onnx.parser.parse_model(_MODEL_TEXT).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
