"""Run-time checks for the assumptions of shape inference.

The session checks those that depend only on input sizes before a step. Nodes in the rank programs check all others.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from autoparallel.formats.assumptions import StoredAssumption
from autoparallel.formats.metadata import ASSUMPTION
from autoparallel.ir import Block
from autoparallel.ir.block import describe_node
from autoparallel.ir.inference import Facts
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.builder.sizes import SIZE_INFO
from autoparallel.partitioner.meta import PINNED
from autoparallel.plan import Plan
from autoparallel.plan.stages import Subject
from autoparallel.sharding import Size, parse_size
from autoparallel.sharding.sizes import get_symbols, maximum

_EXPAND_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def collect_input_assumptions(plan: Plan) -> dict[Size, StoredAssumption]:
    """Return the assumptions of the main block that depend only on input sizes, keyed by `lesser - greater`."""
    facts, assumptions = plan.program.facts, dict[Size, StoredAssumption]()
    for node in plan.program.main_block:
        for excess, assumption in _iter_assumptions(node, plan):
            if get_symbols(excess) <= facts.declared_names.keys():
                assumptions.setdefault(excess, assumption)
    return assumptions


def _iter_assumptions(node: ir.Node | ir.Graph, plan: Plan) -> Iterator[tuple[Size, StoredAssumption]]:
    """Yield (`lesser - greater`, assumption) for what must hold before `node` runs, or before a body returns.

    A reshard of a stacked loop result relies on the inferred shape, so it adds an assumption even if `node` does not.
    """
    facts, reshards = plan.program.facts, plan.sharded.reshards
    operands = node.inputs if isinstance(node, ir.Node) else node.outputs
    stacked = (value for value in operands if value in facts.stack_assumptions and value in plan.graph.visible)
    resharded = [v for v in stacked if v and (plan.graph.visible[v] in reshards or plan.graph.produced[v] in reshards)]
    stack_assumptions = [facts.stack_assumptions[value] for value in resharded]
    for lesser, greater, text in (*facts.assumptions.get(node, ()), *stack_assumptions):
        description = text.replace("{op}", describe_node(node)) if isinstance(node, ir.Node) else text
        yield lesser - greater, StoredAssumption(str(lesser - greater), description)


def write_assumption_check(builder: Builder, assumption: StoredAssumption) -> ir.Value:
    """Write nodes that fail at run time if `assumption` is violated, and return the vector [1] that they produce."""
    return _write_assertion(builder, builder.sizes.vector((maximum(parse_size(assumption.excess), 0) + 1,)), assumption)


def _write_assertion(builder: Builder, length: ir.Value, assumption: StoredAssumption) -> ir.Value:
    """Write a node that fails unless `length` is [1]. ONNX has no assertion op, so this reshapes one element."""
    builder.name_prefix = "assumption"
    checked = declare_type(builder.emit("Reshape", builder.constant([1]), length), SIZE_INFO)
    node = builder.block.graph[-1]
    node.name = f"the plan assumes <<{assumption.text}>>"  # errors of exported models show only the node's name
    node.metadata_props[ASSUMPTION] = assumption.text
    checked.meta[PINNED] = True
    return checked


def write_shape_check(builder: Builder, result: ir.Value, value: ir.Value, facts: Facts) -> ir.Value:
    """Return `result` after a run-time check that it has the sizes that the model declares for the source `value`."""
    node, info = value.producer(), facts.infos[value]
    assert node is not None and info.dtype is not None
    origins = facts.symbol_origins
    sizes = {dim: size for dim, size in enumerate(info.shape or ()) if origins.get(str(size)) != (value, dim)}
    result.type = ir.TensorType(info.dtype)
    actual_sizes = builder.emit("Gather", builder.emit("Shape", result), builder.constant(list(sizes)))
    differences = builder.emit("Abs", builder.emit("Sub", actual_sizes, builder.sizes.vector(tuple(sizes.values()))))
    length = builder.emit("Add", builder.reduce("ReduceSum", differences, [0]), builder.constant([1]))
    text = f"that {describe_node(node)} gives '{value.name}' the shape that the model declares (in its value_info)"
    check = _write_assertion(builder, length, StoredAssumption("", text))
    return builder.emit("Expand", result, check) if info.dtype in _EXPAND_TYPES else builder.emit("Identity", result)


class AssumptionChecker:
    """Writes each check once per block, unless the session or an enclosing block already performs it."""

    def __init__(self, plan: Plan, builder: Builder) -> None:
        self._plan, self._builder = plan, builder
        main = plan.program.main_block.graph
        self._checked = {(main, excess) for excess in collect_input_assumptions(plan)}
        self._checks: dict[tuple[ir.Graph, Size, tuple[int, ...]], ir.Value] = {}

    def write(self, node: ir.Node | ir.Graph, block: Block) -> list[ir.Value]:
        """Write the checks for a source node, or for the end of a body if `node` is a graph, and return their results.

        Dead nodes are checked too, because other shapes may have been inferred from theirs.
        """
        checks: list[ir.Value] = []
        for excess, assumption in _iter_assumptions(node, self._plan):
            stages = self._choose_stages(node, block)
            if not any((outer.graph, excess) in self._checked for outer in block.scope_chain):
                self._checked.add((block.graph, excess))
                with self._builder.assign_stages(stages):
                    self._checks[block.graph, excess, stages] = write_assumption_check(self._builder, assumption)
            checks += filter(None, (self._checks.get((outer.graph, excess, stages)) for outer in block.scope_chain))
        return list(dict.fromkeys(checks))

    def add_dependencies(self, checks: Sequence[ir.Value], operands: list[ir.Value | None]) -> list[ir.Value | None]:
        """Return `operands` with one made to depend on `checks`, so that a check fails before the op that needs it."""
        for position, operand in enumerate(operands if checks else ()):
            if operand and operand.const_value is None and operand.dtype in _EXPAND_TYPES and operand.shape:
                dependent = operand
                for check in checks:
                    dependent = self._builder.emit("Expand", dependent, check)
                    dependent.type, dependent.shape = operand.type, operand.shape
                return [*operands[:position], dependent, *operands[position + 1 :]]
        return operands

    def _choose_stages(self, node: ir.Node | ir.Graph, block: Block) -> tuple[int, ...]:
        """Return the stages that check the assumptions of `node`: those that run it, or else those of its block."""
        if self._plan.stages is None:
            return ()
        subjects: list[Subject] = [node, *filter(None, node.inputs)] if isinstance(node, ir.Node) else []
        return next(filter(None, map(self._plan.get_stages, (*subjects, *block.outputs))), (0,))
