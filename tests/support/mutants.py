"""Mutants: wrong partitions, each made from a correct one by a single change."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from autoparallel_passes.communication import match_collectives

BIAS_OPERANDS = {"Gemm": 2, "Conv": 2, "LayerNormalization": 2, "MatMulNBits": 5}
MIN_WEIGHT_ELEMENTS = 16


class Mutant(NamedTuple):
    kind: str
    subject: str
    change: Callable[[ExitStack], None]  # pushes the undo actions onto the stack


@contextmanager
def apply_mutant(mutant):
    with ExitStack() as undo:
        mutant.change(undo)
        yield


def generate_mutants(parts):
    yield from _mutate_collectives(parts)
    yield from _mutate_shards(parts)
    yield from _mutate_biases(parts)


def _replace_input(node, index, value, undo):
    undo.callback(node.replace_input_with, index, node.inputs[index])
    node.replace_input_with(index, value)


def _mutate_collectives(parts):
    """Yield mutants that drop an AllReduce, or make the last sender of another collective or message send zeros."""
    for collective in match_collectives(parts):
        nodes = [node for _, node in sorted(collective.items()) if node.inputs]
        subject = f"{nodes[0].op_type} of '{nodes[0].inputs[0].name}'"
        if nodes[0].op_type == "AllReduce":
            yield Mutant("collective", f"dropped {subject}", partial(_drop, nodes))
        elif nodes[0].inputs[0].dtype != ir.DataType.BOOL:
            sender = nodes[0] if nodes[0].op_type == "Broadcast" else nodes[-1]
            yield Mutant("collective", f"zeroed {subject}", partial(_send_zeros, sender))


def _drop(nodes, undo):
    for node in nodes:
        for operand, result in zip(node.inputs, node.outputs):
            _redirect(result, ir.node("Identity", [operand]), node, undo)


def _redirect(value, substitute, after, undo):
    """Replace all uses of `value`, including graph outputs, with the output of `substitute`."""
    (new,), name, graph = substitute.outputs, value.name, after.graph
    after.append(substitute)
    undo.callback(graph.remove, substitute, safe=True)
    new.type, new.shape, value.name, new.name = value.type, value.shape, f"{name}/unread", name
    undo.callback(setattr, value, "name", name)
    undo.callback(new.replace_all_uses_with, value, replace_graph_outputs=True)
    value.replace_all_uses_with(new, replace_graph_outputs=True)


def _send_zeros(node, undo):
    operand = node.inputs[0]
    zeros = ir.node("Sub", [operand, operand], outputs=[ir.val(f"{operand.name}/zeros", type=operand.type)])
    zeros.outputs[0].shape = operand.shape
    node.prepend(zeros)
    undo.callback(node.graph.remove, zeros, safe=True)
    _replace_input(node, 0, zeros.outputs[0], undo)


def _mutate_shards(parts):
    """Yield a mutant per weight, whose shard on the last rank that holds it is reversed and rotated by one."""
    last = {name: value for program in parts for name, value in program.main.graph.initializers.items()}
    for name, value in last.items():
        array = value.const_value.numpy() if value.const_value.size >= MIN_WEIGHT_ELEMENTS else np.zeros(1)
        if len(np.unique(array)) > 1:
            altered = ir.Tensor(np.roll(array.ravel()[::-1], 1).reshape(array.shape), value.dtype, name=name)
            yield Mutant("shard", name, partial(_replace_weight, value, altered))


def _replace_weight(value, tensor, undo):
    undo.callback(setattr, value, "const_value", value.const_value)
    value.const_value = tensor


def _mutate_biases(parts):
    """Yield a mutant per non-zero bias vector, which the first rank that has it omits."""
    seen = set()
    for node in (node for program in parts for node in program.main.graph.all_nodes()):
        for index in (0, 1) if node.op_type == "Add" else [BIAS_OPERANDS.get(node.op_type, len(node.inputs))]:
            bias = node.inputs[index] if index < len(node.inputs) else None
            tensor = bias and bias.const_value
            is_vector = tensor and len(tensor.shape) == 1 and tensor.size > 1 and tensor.dtype.is_floating_point()
            if is_vector and tensor.numpy().any() and (key := (bias.name, node.outputs[0].name)) not in seen:
                seen.add(key)
                yield Mutant("bias", bias.name, partial(_zero_bias, node, index))


def _zero_bias(node, index, undo):
    """Replace the bias input with zeros. The weight is unchanged, so only the outputs reveal the mutant."""
    bias = node.inputs[index]
    zeros = ir.node("Sub", [bias, bias], outputs=[ir.val(f"{bias.name}/zeros")])
    node.prepend(zeros)
    undo.callback(node.graph.remove, zeros, safe=True)
    _replace_input(node, index, zeros.outputs[0], undo)


def save_unchecked(parts, directory):
    """Save `parts` without the agreement check, which could reject a mutant before `verify` sees it."""
    parts.check = lambda: None
    parts.save(directory)
