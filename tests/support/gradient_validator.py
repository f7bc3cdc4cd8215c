"""Runs the generated gradient of a sample, and compares it with finite differences along random directions."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

import autoparallel as ap
from autoparallel.autodiff import GraphBuilder, NoGradientError, differentiate
from autoparallel.autodiff.registry import FROZEN_OPERANDS, get_cotangent_dtype
from autoparallel.compiler.training_step.opset_upgrade import upgrade_opset
from autoparallel.ir import TensorInfo
from autoparallel.onnx_graph.traversal import walk_graphs
from tests.support.gradient_oracle import compute_slopes, convert_floats, copy_model, make_ort_runner

TOLERANCE = {"float64": 1e-4, "float32": 1e-4, "float16": 4e-3}
"""Relative to the norm of the gradient. The values are those of `assert_same`."""

_MIN_RELATIVE_SCALE = 0.02  # a gradient that cancels to 0 is compared at this fraction of the largest norm


def build_backward_program(model, operands, outputs):
    """Return a program with an input `<output>.cotangent` per output, and an output `<operand>.gradient` if one
    exists.
    """
    program = ap.load(model)
    upgrade_opset(program)
    graph, builder = program.model.graph, GraphBuilder(program)
    values, seeds = {value.name: value for value in program.values()}, {}
    for name in outputs:
        info = builder.infos[values[name]]
        seed = seeds[values[name]] = builder.add_input(name, TensorInfo(get_cotangent_dtype(info.dtype), info.shape))
        seed.value.name = f"{name}.cotangent"
    terms = differentiate(builder, seeds, [values[name] for name in operands])
    graph.outputs.clear()
    for operand in filter(terms.get, terms):
        graph.outputs.append(builder.add_all(terms[operand]).op("Identity").value)
        graph.outputs[-1].name = f"{operand.name}.gradient"
    program.main_block.remove_dead_nodes(())
    return program


def compute_gradients(model, feeds, operands, cotangents):
    """Return the gradients by name, omitting operands on which the outputs do not depend."""
    return _run_backward(build_backward_program(model, operands, cotangents), feeds, cotangents)


def _run_backward(program, feeds, cotangents):
    if not program.model.graph.outputs:
        return {}
    inputs = feeds | {f"{name}.cotangent": dy for name, dy in cotangents.items()}
    inputs = {value.name: inputs[value.name].astype(value.dtype.numpy()) for value in program.model.graph.inputs}
    results = make_ort_runner(ir.to_proto(program.model))(inputs)
    return {name.removesuffix(".gradient"): gradient for name, gradient in results.items()}


def _get_weights(model):
    return [tensor for graph in walk_graphs(model.graph) for tensor in graph.initializer if tensor.name.startswith("w")]


def _get_arrays(sample):
    return sample.feeds | {tensor.name: numpy_helper.to_array(tensor) for tensor in _get_weights(sample.model)}


def _perturb_operands(sample, operands, rng):
    """Add noise to avoid the nondifferentiable zeros and ties in ONNX's tests.

    The noise is positive, because many values lie at the lower end of an op's domain.
    """
    arrays = _get_arrays(sample)
    perturbed = {
        name: np.asarray(x + rng.uniform(0.01, 0.03, x.shape), x.dtype)
        for name, x in arrays.items()
        if name in operands
    }
    model = copy_model(sample.model)
    for tensor in (tensor for tensor in _get_weights(model) if tensor.name in perturbed):
        tensor.CopyFrom(numpy_helper.from_array(perturbed[tensor.name], tensor.name))
    return replace(sample, model=model, feeds={name: perturbed.get(name, x) for name, x in sample.feeds.items()})


def _is_frozen(model, name):
    consumers = [node for graph in walk_graphs(model.graph) for node in graph.node if name in node.input]
    return all(
        list(node.input).index(name) in (FROZEN_OPERANDS.get(node.domain, node.op_type) or ()) for node in consumers
    )


def _filter_differentiable(model, operands, outputs):
    """Return the differentiable operands and outputs, and the reasons for the others, except for frozen operands."""

    def get_unsupported_reason(operands, outputs):
        try:
            build_backward_program(model, operands, outputs)
        except NoGradientError as error:
            return str(error)
        return None

    by_operand = (
        {name: get_unsupported_reason([name], outputs[:1]) for name in operands}
        if get_unsupported_reason(operands, outputs[:1])
        else {}
    )
    operands = [name for name in operands if not by_operand.get(name)]
    by_output = {name: get_unsupported_reason(operands, [name]) for name in outputs[1:]}
    reasons = {*by_output.values(), *(reason for name, reason in by_operand.items() if not _is_frozen(model, name))}
    return operands, [name for name in outputs if not by_output.get(name)], reasons - {None}


class GradientTrial:
    """Differentiates a randomly weighted sum of a sample's float outputs with respect to its float inputs and
    weights.

    Operands and outputs without a gradient are omitted, and `unsupported_reasons` says why.
    """

    def __init__(self, sample, outputs=None):
        rng, run, arrays = np.random.default_rng(0), make_ort_runner(sample.model), _get_arrays(sample)
        self.operands, self.unsupported_reasons = [name for name, x in arrays.items() if x.dtype.kind == "f"], set()
        self.outputs = outputs or [name for name, y in run(sample.feeds).items() if y.dtype.kind == "f"]
        try:
            self._differentiate(sample, rng)
        except NoGradientError:
            self.operands, self.outputs, self.unsupported_reasons = _filter_differentiable(
                sample.model, self.operands, self.outputs
            )
            self._differentiate(sample, rng)
        self.expected = (make_ort_runner(self.sample.model) if _get_weights(sample.model) else run)(self.sample.feeds)
        self.cotangents = {name: np.asarray(rng.standard_normal(self.expected[name].shape)) for name in self.outputs}
        self.directions = [(name, rng.standard_normal(arrays[name].shape)) for name in self.operands * 2]

    def _differentiate(self, sample, rng):
        self.sample = _perturb_operands(sample, self.operands, rng)
        self._program = build_backward_program(self.sample.model, self.operands, self.outputs)

    @property
    def has_slopes(self):
        is_finite = all(np.isfinite(self.expected[name]).all() for name in self.outputs)
        return bool(self.operands and self.outputs and is_finite)

    @cached_property
    def slopes(self):
        return compute_slopes(
            self.sample.model, _get_arrays(self.sample), self.expected, self.cotangents, self.directions
        )

    def check(self, model=None):
        """Assert that the gradients match the slopes. `model` is an equivalent variant of the sample's model."""
        program = build_backward_program(model, self.operands, self.outputs) if model else self._program
        result, arrays = _run_backward(program, self.sample.feeds, self.cotangents), _get_arrays(self.sample)
        floats = [x.dtype for x in (*arrays.values(), *self.expected.values()) if x.dtype.kind == "f"]
        tolerance = max(TOLERANCE[dtype.name] for dtype in floats)
        min_scale = _MIN_RELATIVE_SCALE * max(1, *(np.linalg.norm(array) for array in (*result.values(), 0)))
        for (name, direction), expected_slope in zip(self.directions, self.slopes):
            gradient = result.get(name, np.zeros(direction.shape, np.promote_types(arrays[name].dtype, np.float32)))
            assert gradient.shape == direction.shape, f"the gradient of {name} has the shape {gradient.shape}"
            assert gradient.dtype == np.promote_types(arrays[name].dtype, np.float32)
            slope, scale = np.sum(gradient * direction), max(np.linalg.norm(gradient), min_scale)
            assert abs(slope - expected_slope) <= tolerance * scale, (
                f"along {name}, the gradient has the slope {slope}, not {expected_slope}"
            )

    def check_with_dynamic_dims(self):
        """Give each input dim its own symbol, so that broadcasting is known only at run time."""
        model = copy_model(self.sample.model)
        for info in (info for info in model.graph.input if info.name in self.operands):
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                dim.dim_param = f"{info.name}_{axis}"
        try:
            self.check(model)
        except NoGradientError as error:
            self.unsupported_reasons.add(str(error))

    def check_at_opset(self, opset):
        """Check the sample at `opset` if it gives the same outputs there, and return whether it does."""
        model = copy_model(self.sample.model)
        next(entry for entry in model.opset_import if not entry.domain).version = opset
        is_defined = opset >= 11 or all(node.domain or onnx.defs.has(node.op_type, opset) for node in model.graph.node)
        results = is_defined and try_run(model, self.sample.feeds)
        is_equivalent = bool(results) and all(np.array_equal(results[name], y) for name, y in self.expected.items())
        if is_equivalent:
            self.check(model)
        return is_equivalent


def try_run(model, feeds):
    try:
        return make_ort_runner(model)(feeds)
    except Exception:  # ONNX Runtime's errors have no common base
        return None


def validate_gradients(sample, outputs=None):
    """Check a sample, all of whose operands must be differentiable."""
    trial = GradientTrial(sample, outputs)
    assert trial.has_slopes
    assert not trial.unsupported_reasons
    trial.check()
    return trial


def convert_to_float16(sample):
    """Return `sample` in float16, or None if ONNX Runtime cannot run that."""
    model, feeds = convert_floats(sample.model, np.float16, sample.feeds)
    return replace(sample, model=model, feeds=feeds) if try_run(model, feeds) else None
