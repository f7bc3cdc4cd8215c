import onnx

from tests.support.graphs import parse_test_model

text = "(float[B,8] x, float[8,8] w0, float[8,8] w1) => (float[B,8] logits)"
onnx.save(parse_test_model(text + "{ hidden = MatMul(x, w0)  logits = MatMul(hidden, w1) }"), "model.onnx")
