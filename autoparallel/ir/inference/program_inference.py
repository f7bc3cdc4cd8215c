"""Shape inference over a whole program, including branches and loops."""

import keyword
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import onnx_ir as ir

from autoparallel.ir.block import Block, describe_node, get_subgraphs, is_control_flow, is_if
from autoparallel.ir.control_flow import LoopSignature
from autoparallel.ir.dims import is_dim_free
from autoparallel.ir.inference.assumptions import Assumption, assume_no_int32_overflow, get_unproved_assumptions
from autoparallel.ir.inference.registry import UNKNOWN_SIZE, infer_op
from autoparallel.ir.inference.unproven_sizes import estimate_sizes, filter_declared_sizes, get_declared_sizes
from autoparallel.ir.maps import serialize_type
from autoparallel.ir.op import CONTRIB_DOMAIN, Op, TensorInfo, Unknown, get_attribute_items
from autoparallel.sharding import Shape, Size
from autoparallel.sharding.sizes import get_symbols, is_at_most, maximum, product, symbol, with_size

type _OpKey = tuple[str, str, int, tuple[tuple[str, ir.AttributeType, Any], ...], tuple[TensorInfo | None, ...]]
"""The fields of an `Op` other than `outputs`."""


@dataclass
class Facts:
    """The results of shape inference for a program.

    Attributes:
        infos: The type and the global shape of each value.
        ops: The description of each node.
        symbol_origins: For each symbol, the first value and dim that have that size.
        declared_names: For each symbol in the model's inputs, the name that the model gives that dim.
        estimated_sizes: An estimate for each symbol that depends on data. It is used only for planning.
        bounded_symbols: The symbols whose estimate is an upper bound and not a guess.
        unverified: The outputs of unknown ops whose sizes come from the model's declarations. Ranks check them.
        assumptions: What must hold before a node runs, or before a body returns.
        stack_assumptions: For each stacked loop output whose shape holds only if the loop runs at least once, that
            assumption. Such a value can be returned or forwarded without a check.
        branch_inputs: For each input that only one branch reads, that branch.
    """

    infos: dict[ir.Value, TensorInfo] = field(default_factory=dict)
    ops: dict[ir.Node, Op] = field(default_factory=dict)
    symbol_origins: dict[str, tuple[ir.Value, int]] = field(default_factory=dict)
    declared_names: dict[str, str] = field(default_factory=dict)
    estimated_sizes: dict[str, Size] = field(default_factory=dict)
    bounded_symbols: set[str] = field(default_factory=set)
    unverified: set[ir.Value] = field(default_factory=set)
    assumptions: dict[ir.Node | ir.Graph, tuple[Assumption, ...]] = field(default_factory=dict)
    stack_assumptions: dict[ir.Value, Assumption] = field(default_factory=dict)
    branch_inputs: dict[ir.Value, Block] = field(default_factory=dict)

    def is_symbol_current(self, name: str) -> bool:
        """Return True if the symbol `name` is still at its origin. Inferring a loop again may have replaced it."""
        value, dim = self.symbol_origins[name]
        return list(map(str, (self.infos[value].shape or ())[dim : dim + 1])) == [name]


def infer_program(model: ir.Model) -> Facts:
    """Infer the types, the symbolic shapes and the shape arithmetic of all values in `model`."""
    inference = _ProgramInference(model)
    main = Block(model.graph)
    scopes = inference.facts.branch_inputs = find_branch_inputs(main)
    for value in model.graph.inputs:
        inference.declare_input(value, scopes.get(value))
    inference.infer_block(main)
    return inference.facts


def find_branch_inputs(main: Block) -> dict[ir.Value, Block]:
    """Return the inputs that only one branch reads. Callers feed them dummies of any size if it is not taken."""
    bodies_by_condition: dict[tuple[ir.Value | None, str], list[Block]] = {}  # e.g. a branch and its gradient
    for node in main:
        for name, body in main.get_bodies(node).items() if node.op_type == "If" else ():
            bodies_by_condition.setdefault((node.inputs[0], name), []).append(body)
    scopes = {}
    for bodies in bodies_by_condition.values():
        graphs = {block.graph for body in bodies for block in body.walk()}
        for value in main.inputs:
            if value.uses() and all(use.node.graph in graphs for use in value.uses()):
                scopes[value] = bodies[0]
    return scopes


def _get_declared_info(value: ir.Value) -> TensorInfo:
    """Return the declared type of `value`. Declared shapes are often wrong, so only the number of dims is used."""
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return TensorInfo(container=serialize_type(value.type))
    dtype = value.dtype or None
    return TensorInfo(dtype, None if value.shape is None or not dtype else (UNKNOWN_SIZE,) * len(value.shape))


def _strip_contents(info: TensorInfo) -> TensorInfo:
    """Return `info` without contents, and without a container's element shapes, which may not hold in another block."""
    if not info.container:
        return TensorInfo(info.dtype, info.shape)
    return _get_declared_info(ir.Value(type=info.container_type))


class _ProgramInference:
    def __init__(self, model: ir.Model) -> None:
        self.facts = Facts()
        self._model, self._opsets = model, model.opset_imports
        self._inferred: dict[Hashable, tuple[TensorInfo, ...]] = {}
        self._ops: dict[Hashable, Op] = {}
        self._input_symbols: dict[Hashable, Size] = {}
        self._named_sizes: dict[str, Size] = {}  # the sizes of input dims, by their declared names
        self._with_new_symbols: set[ir.Value] = set()
        self._symbol_counter = count()
        self._op_assumptions: dict[Op, tuple[Assumption, ...]] = {}
        self._stack_assumptions = self.facts.stack_assumptions
        self._overflow_assumptions: dict[ir.Value | None, tuple[Assumption, ...]] = {}

    def declare_input(self, value: ir.Value, scope: Block | None) -> None:
        info = _get_declared_info(value)
        if info.shape is not None and value.shape is not None:
            info = info._replace(shape=tuple(self._iter_input_sizes(value, value.shape, scope)))
        self.facts.infos[value] = info

    def _iter_input_sizes(self, value: ir.Value, shape: ir.Shape, scope: Block | None) -> Iterator[Size]:
        for index, dim in enumerate(shape):
            if isinstance(dim, int) and dim >= 0:
                yield dim
                continue
            is_named = not isinstance(dim, int) and re.search(r"[^\W\d]", dim.value or "")
            declared = str(dim) if is_named else f"{value.name}_{index}"
            is_shared = is_named and not is_dim_free(self._model, declared)
            key = (declared, scope if index else None) if is_shared else (value, index)
            if key not in self._input_symbols:
                name = declared if is_shared else f"{value.name}_{index}"
                name = re.sub(r"\W+", "_", name.replace("+", "plus"), flags=re.ASCII).strip("_") or "dim"
                name = name if name.isidentifier() and not keyword.iskeyword(name) else f"dim_{name}"
                while name in self.facts.symbol_origins:
                    name += "_"
                self.facts.symbol_origins[name] = value, index
                self.facts.declared_names[name] = declared
                self._input_symbols[key] = symbol(name)
                if is_shared and key[1] is None:
                    self._named_sizes[declared] = symbol(name)
            yield self._input_symbols[key]

    def _create_symbol(self, value: ir.Value, index: int) -> Size:
        name = next(name for number in self._symbol_counter if (name := f"n{number}") not in self.facts.symbol_origins)
        self.facts.symbol_origins[name] = value, index
        self._with_new_symbols.add(value)
        return symbol(name)

    def _define(self, value: ir.Value, info: TensorInfo) -> TensorInfo:
        if info.shape and any(not isinstance(size, int) and "?" in size.text for size in info.shape):
            sizes = (self._create_symbol(value, i) if "?" in str(size) else size for i, size in enumerate(info.shape))
            info = info._replace(shape=tuple(sizes))
        self.facts.infos[value] = info
        return info

    def infer_block(self, block: Block) -> list[TensorInfo]:
        infos = self.facts.infos
        for value in block.graph.initializers.values():
            assert value.const_value is not None
            infos[value] = TensorInfo.from_tensor(value.const_value)
        for node in block:
            inputs = tuple(None if value is None else infos[value] for value in node.inputs)
            op_key = (node.op_type, node.domain, self._opsets.get(node.domain, 1), get_attribute_items(node), inputs)
            results = self._infer_node(block, node, op_key)
            pairs = zip(node.outputs, results)
            outputs = tuple(self._define(value, info) if value.name else None for value, info in pairs)
            if is_if(node):
                self._estimate_branch_sizes(node, block)
            elif not is_control_flow(node):
                self._estimate_new_symbols(node)
            if node.op_type == "Loop" and not node.domain:
                self._record_stacked_outputs(node, block.get_bodies(node)["body"])
            key = (*op_key, outputs)
            self.facts.ops[node] = self._ops.get(key) or self._ops.setdefault(key, Op(*key))
            self._record_assumptions(node, block)
        if block.owner and (assumptions := tuple(filter(None, map(self._stack_assumptions.get, block.outputs)))):
            self.facts.assumptions[block.graph] = assumptions
        return [infos[value] for value in block.outputs]

    def _record_assumptions(self, node: ir.Node, block: Block) -> None:
        op = self.facts.ops[node]
        if op not in self._op_assumptions:
            self._op_assumptions[op] = get_unproved_assumptions(op)
        inherited = tuple(self._stack_assumptions[value] for value in node.inputs if value in self._stack_assumptions)
        if inherited and not node.domain and node.op_type in ("Identity", "Transpose", "Cast"):
            self._stack_assumptions[node.outputs[0]] = inherited[0]  # these ops do not rely on the inferred shape
            inherited = ()
        elif inherited and not node.domain and node.op_type == "Concat":
            with suppress(Unknown):
                inherited = tuple(self._iter_concat_assumptions(node, op))
        self.facts.assumptions.pop(node, None)  # a loop's body is inferred more than once
        if assumptions := self._op_assumptions[op] + inherited + self._get_overflow_assumptions(node, op):
            self.facts.assumptions[node] = assumptions

    def _iter_concat_assumptions(self, concat: ir.Node, op: Op) -> Iterator[Assumption]:
        """Yield what a Concat of stacked loop outputs assumes.

        Concat skips empty inputs. If all are empty, the output has the other dims of the first.
        """
        element_count = sum(product(op.shape(index)) for index in range(len(op.inputs)))
        for index, value in enumerate(concat.inputs):
            if value is None or not (assumption := self._stack_assumptions.get(value)):
                continue
            if op.shape(index)[op.axis()] != assumption.greater:
                yield assumption
            elif index == 0:
                yield assumption._replace(greater=assumption.greater + element_count)

    def _get_overflow_assumptions(self, node: ir.Node, op: Op) -> tuple[Assumption, ...]:
        """Return the int32 assumptions that the output shapes of `node` depend on.

        A number may wrap around, as a hash does, as long as no shape is inferred from it.
        """
        pending = self._overflow_assumptions
        inherited = tuple(dict.fromkeys(bound for value in node.inputs for bound in pending.get(value, ())))
        for value, info in zip(node.outputs, op.outputs):
            pending[value] = (*inherited, *assume_no_int32_overflow(info)) if info and info.contents else ()
        if not inherited or is_control_flow(node):
            return ()
        inputs = zip(node.inputs, op.inputs)
        masked = tuple(info._replace(contents=None) if info and pending.get(value) else info for value, info in inputs)
        masked_shapes = [info.shape for info in infer_op(replace(op, inputs=masked))]
        return () if masked_shapes == [info.shape for info in infer_op(op)] else inherited

    def _record_stacked_outputs(self, loop: ir.Node, body: Block) -> None:
        """Record the assumption that `loop` runs at least once, for each stacked output whose shape depends on that.

        After zero iterations, ONNX Runtime gives such an output the size 0 in each dim that the body does not declare.
        """
        infos = self.facts.infos
        count, condition = (infos[value].contents if value else (1,) for value in (*loop.inputs, None, None)[:2])
        always_runs = bool(count and condition) and all(is_at_most(1, n) for n in (*(count or ()), *(condition or ())))
        for index, result, _ in () if always_runs else LoopSignature.from_node(loop).stacked:
            declared, stack = body.outputs[index].shape, loop.outputs[result]
            shape = infos[stack].shape or ()
            is_declared = declared is not None and declared.is_static() and tuple(declared) == shape[1:]
            if not is_declared and stack.name and len(shape) > 1:
                text = f"that {describe_node(loop)} runs at least once"
                self._stack_assumptions[stack] = Assumption(1, shape[0], text)

    def _infer_node(self, block: Block, node: ir.Node, op_key: _OpKey) -> Sequence[TensorInfo]:
        bodies = block.get_bodies(node)
        if is_if(node):
            return self._infer_branches(list(bodies.values()))
        if is_control_flow(node):
            return self._infer_loop(node, bodies["body"])
        for body in bodies.values():
            for value in body.inputs:
                self._define(value, _get_declared_info(value))
            self.infer_block(body)
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])):
            return [TensorInfo.from_tensor(tensor)]
        key = (*op_key, tuple(TensorInfo() if value.name else None for value in node.outputs))
        if key not in self._inferred:
            self._inferred[key] = tuple(infer_op(Op(*key)))
        pairs, inputs = zip(self._inferred[key], node.outputs), op_key[-1]
        return [info if info.dtype or info.container else self._use_declaration(value, inputs) for info, value in pairs]

    def _use_declaration(self, value: ir.Value, operands: Sequence[TensorInfo | None]) -> TensorInfo:
        """Return the declared type and the plausible declared sizes of `value`, an output of an unknown op.

        The sizes are ignored for a contrib op's outputs after the first, which are often caches.
        """
        info, node = _get_declared_info(value), value.producer()
        assert node is not None
        may_be_cache = node.domain == CONTRIB_DOMAIN and value is not node.outputs[0]
        self.facts.unverified.discard(value)
        if not info.shape or not value.uses() or may_be_cache or get_subgraphs(node):
            return info
        sizes = filter_declared_sizes(get_declared_sizes(value, self._named_sizes), operands)
        if any(sizes):
            self.facts.unverified.add(value)
        return info._replace(shape=tuple(size or UNKNOWN_SIZE for size in sizes))

    def _estimate_new_symbols(self, node: ir.Node) -> None:
        origins = self.facts.symbol_origins
        for value in filter(self._with_new_symbols.__contains__, node.outputs):
            shape = self.facts.infos[value].shape or ()
            unknown = [dim for dim, size in enumerate(shape) if origins.get(str(size)) == (value, dim)]
            declared = get_declared_sizes(value, self._named_sizes) if len(value.shape or ()) == len(shape) else []
            for dim, size in estimate_sizes(node, shape, unknown, self.facts.infos).items() if unknown else ():
                self.facts.estimated_sizes[str(shape[dim])] = (declared and declared[dim]) or size

    def _infer_branches(self, bodies: list[Block]) -> list[TensorInfo]:
        results = []
        for a, b in zip(*map(self.infer_block, bodies)):
            shape = None
            if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
                shape = tuple(x if x == y else UNKNOWN_SIZE for x, y in zip(a.shape, b.shape))
            results.append(_strip_contents(a if a.dtype or a.container else b)._replace(shape=shape))
        return results

    def _estimate_branch_sizes(self, node: ir.Node, block: Block) -> None:
        branches = (body.outputs for body in block.get_bodies(node).values())
        for values in zip(node.outputs, *branches):
            for size, a, b in zip(*(self.facts.infos.get(value, TensorInfo()).shape or () for value in values)):
                if a != b:
                    self.facts.estimated_sizes[str(size)] = maximum(a, b)
                    self.facts.bounded_symbols.add(str(size))

    def _infer_loop(self, node: ir.Node, body: Block) -> list[TensorInfo]:
        signature, infos = LoopSignature.from_node(node), self.facts.infos
        operands = [TensorInfo() if value is None else _strip_contents(infos[value]) for value in node.inputs]
        trip_count: Size = UNKNOWN_SIZE
        if node.op_type == "Loop":
            for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL)):
                # ONNX Runtime passes these two as scalars or as vectors of one, whichever the body declares.
                infos[value] = TensorInfo(dtype, (1,) if value.shape is not None and len(value.shape) else ())
        for index, axis in signature.scanned:
            shape = operands[index].shape
            if shape:
                axis %= len(shape)
                trip_count, shape = shape[axis], (*shape[:axis], *shape[axis + 1 :])
            infos[body.inputs[index]] = operands[index]._replace(shape=shape)
        for carry in signature.carries:
            initial, value = operands[carry.input_index], body.inputs[carry.input_index]
            declared = _get_declared_info(value)
            infos[value] = declared if declared.container else initial._replace(dtype=initial.dtype or declared.dtype)
        outer_symbols = set(self.facts.symbol_origins)
        outputs = self.infer_block(body)
        while self._generalize_carries(signature, body, outputs, outer_symbols):
            outputs = self.infer_block(body)

        def hide_inner_symbols(shape: Shape) -> Shape:
            return tuple(size if get_symbols(size) <= outer_symbols else UNKNOWN_SIZE for size in shape)

        results = [infos[body.inputs[carry.input_index]] for carry in signature.carries]
        for index, _, axis in signature.stacked:
            shape = outputs[index].shape
            if shape is not None:
                axis %= len(shape) + 1
                shape = (*shape[:axis], trip_count, *shape[axis:])
            results.append(TensorInfo(outputs[index].dtype, shape))
        return [info._replace(shape=info.shape and hide_inner_symbols(info.shape)) for info in results]

    def _generalize_carries(
        self, signature: LoopSignature, body: Block, outputs: list[TensorInfo], outer_symbols: set[str]
    ) -> bool:
        """Give a new symbol to each carried dim that an iteration changes, and return True if any shape changed.

        Dims that have equal sizes both before and after an iteration share one symbol.
        """
        infos = self.facts.infos
        changing_dims: dict[Size, dict[Size, list[tuple[ir.Value, int]]]] = {}
        changed = False
        for carry in signature.carries:
            value, after = body.inputs[carry.input_index], outputs[carry.body_output_index].shape
            if (before := infos[value].shape) is None:
                continue
            if after is None or len(after) != len(before):
                infos[value] = infos[value]._replace(shape=None)
                changed = True
                continue
            for index, (old, new) in enumerate(zip(before, after)):
                if old != new or not get_symbols(old) <= outer_symbols:
                    changing_dims.setdefault(old, {}).setdefault(new, []).append((value, index))
        changed |= any(len(groups) > 1 or get_symbols(old) <= outer_symbols for old, groups in changing_dims.items())
        for dims in (dims for groups in changing_dims.values() for dims in groups.values()) if changed else ():
            size = self._create_symbol(*dims[0])
            for value, index in dims:
                infos[value] = infos[value]._replace(shape=with_size(infos[value].shape or (), index, size))
        return changed
