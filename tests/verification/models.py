"""Small models in ONNX's text format."""

import numpy as np
import onnx


def parse_model(graph, **weights):
    """Return a model from the text of `graph`. Each keyword gives the shape of a random weight."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> g {graph}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model
