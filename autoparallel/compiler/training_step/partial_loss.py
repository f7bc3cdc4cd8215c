"""Rewrites a model's own loss so that its values on the micro-batches add up to its value on the whole batch."""

from base64 import b64encode
from collections.abc import Collection, Sequence
from functools import partial

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from autoparallel.autodiff import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.registry import get_cotangent_dtype
from autoparallel.compiler.training_step.batch_reductions import (
    ADDITIVE_OPS,
    BatchReductions,
    Scope,
    is_mean,
    is_weighted_mean,
)
from autoparallel.compiler.training_step.forward_editor import replace_operand, replace_result
from autoparallel.compiler.training_step.weight_uses import get_tensor, has_data
from autoparallel.formats.training import PartialLoss, Statistic
from autoparallel.ir import Program, TensorInfo

_MAX_CONSTANT_BYTES = 2**21  # of one initializer in the graph of the statistics, which the manifest holds


def is_statistic_constant(value: ir.Value, trained: Collection[str], frozen: Collection[str]) -> bool:
    """Return True if the initializer `value` is small, and is neither a weight in `trained` nor a slice of one."""
    tensor = value.const_value
    if tensor is None or value.name in trained or not has_data(value):
        return False
    is_frozen = value.name in frozen or tensor.size == 1 or not tensor.dtype.is_floating_point()
    return is_frozen and tensor.nbytes <= _MAX_CONSTANT_BYTES


def write_partial_loss(program: Program, reductions: BatchReductions) -> PartialLoss:
    """Rewrite `program`, which `reductions` describes, and return the description of the inputs that it gains."""
    rewriter = _LossRewriter(program)
    # Operands first: `reductions` does not know the values that replace the results.
    for node in list(program.main_block):
        if (index := reductions.get_divisor_index(node)) is not None:
            replace_operand(rewriter.builder, node, index, _replace_zero)
        if node.op_type in ADDITIVE_OPS and reductions.get_scope(node.outputs[0]).is_partial:
            for index in range(node.op_type == "Where", len(node.inputs)):
                if not reductions.get_scope(node.inputs[index]).is_partial:
                    replace_operand(rewriter.builder, node, index, rewriter.scale_by_fraction)
    for node in reductions.sources:
        rewriter.rewrite_source(node, reductions.get_scope(node.outputs[0]))
    if reductions.get_scope(reductions.loss) is Scope.ROWS:  # the loss of a static batch of one row
        replace_result(rewriter.builder, reductions.loss, rewriter.scale_by_fraction)
    graph = _serialize_subgraph(program, list(rewriter.statistics.values())) if rewriter.statistics else None
    program.main_block.remove_dead_nodes(program.pinned)
    program.invalidate_facts()
    return PartialLoss(rewriter.fraction.name or "", tuple(rewriter.statistics), graph, reductions.is_normalized)


class _LossRewriter:
    def __init__(self, program: Program) -> None:
        self.builder = GraphBuilder(program)
        self.fraction = self._add_input("step/row_fraction", ir.DataType.FLOAT)
        self.statistics: dict[Statistic, ir.Value] = {}  # each with its value in one micro-batch

    def scale_by_fraction(self, term: SymbolicTensor) -> SymbolicTensor:
        return term * term.builder.wrap_value(self.fraction).cast(term.dtype)

    def rewrite_source(self, node: ir.Node, scope: Scope) -> None:
        op, replace = self.builder.get_op(node), partial(replace_result, self.builder, node.outputs[0])
        if scope is Scope.ROW_COUNT:
            replace(lambda count: count / count.builder.wrap_value(self.fraction).cast(count.dtype))
        elif scope is Scope.STATISTIC:
            replace(lambda local: self._add_statistic(local, is_mean(op)).cast(local.dtype).reshape(*local.dims))
        elif is_weighted_mean(op):
            self._rewrite_weighted_mean(node)
        elif is_mean(op):
            replace(self.scale_by_fraction)

    def _rewrite_weighted_mean(self, node: ir.Node) -> None:
        """Divide by the total label weight. Sum in float32: the sum may overflow float16 where the mean does not."""

        def write_mean(mean: SymbolicTensor) -> SymbolicTensor:
            dtype = get_cotangent_dtype(mean.dtype)
            scores, labels, *class_weights = (mean.builder.wrap_value(value) for value in node.inputs if value)
            class_weights = [weights.cast(dtype) for weights in class_weights]
            ignore_index = node.attributes.get_int("ignore_index")
            is_ignored = labels.equals(-1 if ignore_index is None else ignore_index)
            weights = (
                class_weights[0].gather(labels.masked_fill(is_ignored))
                if class_weights
                else scores.cast(dtype).to_tensor(1)
            )
            divisor = self._add_statistic(weights.masked_fill(is_ignored).sum(), is_mean=False)
            scores = scores.cast(dtype)
            total = scores.op(node.op_type, labels, *class_weights, reduction="sum", ignore_index=ignore_index)
            return (total / _replace_zero(divisor)).cast(mean.dtype)

        replace_result(self.builder, node.outputs[0], write_mean)

    def _add_statistic(self, local: SymbolicTensor, is_mean: bool) -> SymbolicTensor:
        """Return a new input for the total of `local` over the micro-batches."""
        total = self._add_input(f"step/statistic{len(self.statistics)}", get_cotangent_dtype(local.dtype))
        self.statistics[Statistic(total.name or "", is_mean)] = local.value
        return local.builder.wrap_value(total)

    def _add_input(self, name: str, dtype: ir.DataType) -> ir.Value:
        value = ir.val(self.builder.make_unique_name(name), dtype, [])
        self.builder.set_info(value, TensorInfo(dtype, ()))
        self.builder.graph.inputs.append(value)
        return value


def _replace_zero(divisor: SymbolicTensor) -> SymbolicTensor:
    """Replace a `divisor` of 0 by 1, so that a term without labels is 0 instead of NaN."""
    return divisor.masked_fill(divisor.equals(0), 1)


def _serialize_subgraph(program: Program, outputs: Sequence[ir.Value]) -> str:
    """Return an ONNX model, in base64, that computes `outputs` from the program's inputs."""
    main, needed, nodes = program.model.graph, set(outputs), []
    for node in reversed(main):
        if not needed.isdisjoint(node.outputs):
            nodes.append(ir.serde.serialize_node(node))
            needed.update(filter(None, node.inputs))
    used_inputs = (value for value in main.inputs if value in needed)
    inputs = [helper.make_tensor_value_info(value.name or "", value.dtype or 0, None) for value in used_inputs]
    constants = ((name, value) for name, value in main.initializers.items() if value in needed)
    initializers = [numpy_helper.from_array(get_tensor(value).numpy(), name) for name, value in constants]
    results = [onnx.ValueInfoProto(name=value.name) for value in outputs]
    graph = helper.make_graph(nodes[::-1], "statistics", inputs, results, initializers)
    opsets = [helper.make_opsetid("", program.opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=program.model.ir_version)
    return b64encode(model.SerializeToString(deterministic=True)).decode()
