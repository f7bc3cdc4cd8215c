"""Detects initializers that a `SessionOptions` overrides. It has no getter for them, so a probe model is run."""

from typing import Any

import numpy as np

from autoparallel.errors import InputError
from autoparallel.runtime.session.model import Model

_SENTINEL = np.array([[0x5EED, -1, 0x7A11]], np.int64)
_HINT = "Store the tensor in the model and partition again, or make it a model input and feed it."


def check_no_initializer_overrides(options: Any, model: Model) -> None:
    """Raise InputError if `options` replaces an initializer of `model`, as `add_initializer` does."""
    import onnx
    import onnxruntime

    if (initializer_names := model.manifest.description.initializer_names) is None:
        raise InputError("sess_options cannot be checked without the initializer names.\nPartition the model again.")
    # The first output keeps the graph valid for a model that has no initializer.
    names = list(dict.fromkeys(["autoparallel.probe", *initializer_names]))
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, _SENTINEL.shape) for name in names]
    initializers = [onnx.numpy_helper.from_array(_SENTINEL, name) for name in names]
    graph = onnx.helper.make_graph([], "probe", [], outputs, initializers)
    probe = onnx.helper.make_model(graph, ir_version=7, opset_imports=[onnx.helper.make_opsetid("", 13)])
    try:
        session = onnxruntime.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])
        values = session.run(names, {})
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(
            "sess_options has a setting that cannot apply to a split model, such as a tensor from add_initializer or "
            f"add_external_initializers. {_HINT}\nONNX Runtime reports: {error}"
        ) from error
    for name, value in zip(names, values, strict=True):
        if not np.array_equal(value, _SENTINEL):
            raise InputError(
                f"SessionOptions.add_initializer cannot replace '{name}': the ranks load their own shards.\n{_HINT}"
            )
