"""Directional derivatives (slopes) of a model by central differences in float64, independent of `autodiff`."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import autoparallel as ap
from autoparallel.autodiff import ForwardCall, GraphBuilder
from autoparallel.autodiff.registry import GRADIENT_RULES
from autoparallel.compiler.training_step.opset_upgrade import upgrade_opset
from autoparallel.onnx_graph.traversal import walk_graphs
from tests.support.definitions import inline_definitions
from tests.support.gradient_definitions import NUMPY_OPS
from tests.support.graphs import assert_same

STEP = 1e-6
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)


def make_ort_runner(model):
    """Return a function that runs `model` in ONNX Runtime without optimizations, and returns its outputs by name."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(inline_definitions(model).SerializeToString(), options)
    return lambda feeds: dict(zip((output.name for output in model.graph.output), session.run(None, feeds)))


def copy_model(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def convert_floats(model, dtype, feeds):
    """Return copies of `model` and `feeds` with all float32 and float16 tensors converted to `dtype`."""
    model, element_type = copy_model(model), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for graph in walk_graphs(model.graph):
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.type.tensor_type.elem_type in _FLOAT_TYPES:
                info.type.tensor_type.elem_type = element_type
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}  # always float32
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type in _FLOAT_TYPES and tensor.name not in scales:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i in _FLOAT_TYPES:
                attribute.i = element_type
    return model, {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}


def _make_numpy_runner(model):
    evaluator = ReferenceEvaluator(model, new_ops=NUMPY_OPS)
    return lambda feeds: dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, feeds))))


def _decompose_last_node(model):
    """Return `model` with its last node replaced by the registered decomposition."""
    program = ap.load(model)
    upgrade_opset(program)
    graph = program.model.graph
    node = graph[-1]
    results = GRADIENT_RULES.get(node.domain, node.op_type).decomposition(ForwardCall(node, GraphBuilder(program)))
    replacements = {
        value: tensor.op("Identity").value for value, tensor in zip(node.outputs, results) if tensor and value.name
    }
    graph.outputs.clear()
    for value, result in replacements.items():
        result.name, value.name = value.name, f"{value.name}/fused"
        graph.outputs.append(result)
    program.main_block.remove_dead_nodes(())
    return ir.to_proto(program.model)


def _make_feeds_inputs(model, feeds, outputs):
    """Return a copy of `model` in which every name in `feeds`, even a subgraph initializer, is a static graph input."""
    model = copy_model(model)
    for graph in walk_graphs(model.graph):
        for tensor in [tensor for tensor in graph.initializer if tensor.name in feeds]:
            graph.initializer.remove(tensor)
    for info in [info for info in model.graph.output if info.name not in outputs]:
        model.graph.output.remove(info)
    del model.graph.input[:]
    for name, x in feeds.items():
        model.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    return model


class NoOracleError(Exception):
    pass


def compute_slopes(model, feeds, expected, cotangents, directions):
    """Return the slope of the cotangent-weighted sum of the outputs along each (name, array) in `directions`.

    Use the first float64 backend that reproduces the `expected` outputs and is smooth enough. `feeds` must
    include the weights.
    """
    model, feeds = convert_floats(_make_feeds_inputs(model, feeds, cotangents), np.float64, feeds)
    errors = []
    for transform, backend in [
        (transform, backend)
        for transform in (copy_model, _decompose_last_node)
        for backend in (make_ort_runner, _make_numpy_runner)
    ]:
        try:
            with np.errstate(all="ignore"):
                return _compute_central_differences(backend(transform(model)), feeds, expected, cotangents, directions)
        except Exception as error:  # usually a missing float64 kernel
            errors.append(f"{transform.__name__}, {backend.__name__}: {error!r}"[:200])
    raise NoOracleError("\n".join(errors))


def _compute_central_differences(run, feeds, expected, cotangents, directions):
    def estimate_slope(operand, direction, step=STEP):
        ahead, behind = (run(feeds | {operand: np.asarray(feeds[operand] + by * direction)}) for by in (step, -step))
        return sum(np.sum((ahead[name] - behind[name]) * dy) for name, dy in cotangents.items()) / (2 * step)

    results = run(feeds)
    for name in cotangents:
        assert_same(results[name].astype(expected[name].dtype), expected[name], name)
    estimates = [estimate_slope(*entry) for entry in directions]
    assert abs(estimate_slope(*directions[0], STEP / 3) - estimates[0]) < 1e-5 * (abs(estimates[0]) + 1), (
        "the op rounds to float32 internally, or is not smooth here"
    )
    return estimates
