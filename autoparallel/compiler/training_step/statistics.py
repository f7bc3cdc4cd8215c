"""Updates the running statistics of BatchNormalization in training mode, once a step and from the whole batch."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.builder import Dim
from autoparallel.compiler.training_step.provenance import was_in_training_mode
from autoparallel.compiler.training_step.weight_uses import find_source, find_uses
from autoparallel.errors import InputError
from autoparallel.ir import Program
from autoparallel.ir.block import describe_node

_STATISTIC_INPUTS = (3, 4)  # the running mean and the running variance
_DEFAULT_MOMENTUM = 0.9


@dataclass(frozen=True)
class RunningStatistics:
    """The state of one batch normalization layer."""

    mean: str
    variance: str
    outputs: tuple[str, ...]  # the first output of each node that calls the layer, in order


def restore_training_mode(program: Program) -> None:
    """Set training_mode=1 on each BatchNormalization whose metadata says that PyTorch ran it in training mode."""
    for node in program.model.graph.all_nodes():
        if node.op_type == "BatchNormalization" and was_in_training_mode(node) and not _is_in_training_mode(node):
            node.attributes.add(ir.AttrInt64("training_mode", 1))
            node.resize_outputs(3)
            for output, suffix in zip(node.outputs[1:], ("running_mean", "running_variance")):
                output.name = f"{node.outputs[0].name}/{suffix}"
            program.invalidate_facts()


def is_running_statistic(node: ir.Node, index: int) -> bool:
    """Return True if `node` is a BatchNormalization in training mode, and input `index` is one of its statistics."""
    return index in _STATISTIC_INPUTS and _is_in_training_mode(node)


def find_running_statistics(
    program: Program, weights: Mapping[str, ir.Value], excluded: Collection[str]
) -> tuple[list[RunningStatistics], list[str]]:
    """Return the statistics to update, and the first outputs of the nodes in training mode that update none.

    Statistics are updated if both are among `weights`, and neither is named in `excluded`.
    """
    layers: dict[tuple[str, str], list[str]] = {}
    untracked = []
    for node in filter(_is_in_training_mode, program.model.graph.all_nodes()):
        mean, variance = (_find_statistic(node, index).name or "" for index in _STATISTIC_INPUTS)
        if any(name not in weights or name in excluded for name in (mean, variance)):
            untracked.append(node.outputs[0].name or "")
            continue
        if reason := _find_unsupported_reason(program, node, weights[mean], weights[variance]):
            raise InputError(
                f"the running statistics of {describe_node(node)} cannot be updated, because {reason}.\n"
                f"Export it in evaluation mode, or give --freeze {shlex.quote(mean)} to keep it in training mode."
            )
        layers.setdefault((mean, variance), []).append(node.outputs[0].name or "")
    return [RunningStatistics(*names, tuple(outputs)) for names, outputs in layers.items()], untracked


def copy_statistics(builder: GraphBuilder, node: ir.Node) -> None:
    """Make `node` read copies of its statistics, because ONNX Runtime's kernel overwrites these inputs in place.

    The copies are products, since the output of an Identity may share the memory of its input.
    """
    last_node = builder.graph[-1]
    for index in _STATISTIC_INPUTS:
        operand = node.inputs[index]
        assert operand is not None
        node.replace_input_with(index, builder.wrap_value(operand).op("Mul", 1).value)
    copies = builder.get_nodes_after(last_node)
    builder.graph.remove(copies)
    node.prepend(copies)


def build_batch_sums(builder: GraphBuilder, node: ir.Node, channel_count: Dim) -> list[SymbolicTensor]:
    """Return the count, the sum and the sum of squares of each channel of the input of `node`, in float64.

    These add up over micro-batches. The variance is computed from centered values, so nothing cancels in float32.
    """
    assert node.inputs[0] is not None
    x = builder.wrap_value(node.inputs[0])
    x = x if x.dtype == ir.DataType.DOUBLE else x.cast(ir.DataType.FLOAT)
    axes = [0, *range(2, x.rank)]
    mean = x.mean(axes, keepdims=False)
    centered = x - mean.unsqueeze(*range(1, x.rank - 1))
    variance = (centered * centered).mean(axes, keepdims=False).cast(ir.DataType.DOUBLE)
    mean = mean.cast(ir.DataType.DOUBLE)
    count = mean * 0 + x.op("Size").cast(ir.DataType.DOUBLE) / channel_count  # a vector, laid out as `mean` is
    return [count, mean * count, (variance + mean * mean) * count]


def build_statistics_update(
    node: ir.Node, states: Sequence[SymbolicTensor], sums: Sequence[SymbolicTensor]
) -> list[SymbolicTensor]:
    """Return the next running mean and variance from `states`, the current ones, and the step's `sums`.

    As in PyTorch, the running variance is the unbiased estimate.
    """
    count, total, squares = sums
    mean = total / count
    variance = (squares - total * mean).op("Max", 0) / (count - 1).op("Max", 1)
    momentum = node.attributes.get_float("momentum", _DEFAULT_MOMENTUM)
    return [old * momentum + new.cast(old.dtype) * (1 - momentum) for old, new in zip(states, (mean, variance))]


def _is_in_training_mode(node: ir.Node) -> bool:
    return node.op_type == "BatchNormalization" and bool(node.attributes.get_int("training_mode"))


def _find_statistic(node: ir.Node, index: int) -> ir.Value:
    """Return the source of input `index`. A layer's second call may read the statistics that its first returned."""
    operand = node.inputs[index]
    assert operand is not None
    source = find_source(operand)
    producer = source.producer()
    is_returned = producer is not None and _is_in_training_mode(producer) and source is producer.outputs[index - 2]
    return _find_statistic(producer, index) if producer and is_returned else source


def _find_unsupported_reason(program: Program, node: ir.Node, *statistics: ir.Value) -> str | None:
    if node.graph is not program.model.graph:
        return "it is in the body of an If, a Loop or a Scan"
    for weight in statistics:
        if len(weight.shape or ()) != 1:
            return f"'{weight.name}' is not stored as a vector"
        if _is_shared_with_other_layer(weight, statistics):
            return f"'{weight.name}' also holds another layer's statistic"
    return None


def _is_shared_with_other_layer(weight: ir.Value, statistics: Sequence[ir.Value]) -> bool:
    nodes = (node for node, index in find_uses(weight) if is_running_statistic(node, index))
    pairs = ([_find_statistic(node, index) for index in _STATISTIC_INPUTS] for node in nodes)
    return any(pair != list(statistics) or pair[0] is pair[1] for pair in pairs)
