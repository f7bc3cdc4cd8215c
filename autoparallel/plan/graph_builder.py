"""Builds the `PlanGraph` of a request's program."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir import Block, Op, TensorInfo, Unknown
from autoparallel.ir.block import describe_node, is_control_flow, is_if, is_loop
from autoparallel.ir.control_flow import LoopSignature, has_condition
from autoparallel.plan.frozen_dict import FrozenDict
from autoparallel.plan.graph import Carry, Endpoint, NodeKind, PlanGraph, PlanNode, Slot, Tensor
from autoparallel.plan.request import Request, parse_annotation
from autoparallel.plan.roles import ValueRole
from autoparallel.plan.routing import Routing, RoutingInput, find_routing
from autoparallel.rules import FactorKind, Signature, get_signature, get_spmd_rule, signature
from autoparallel.rules.notation import format_dims
from autoparallel.rules.traits import Primitive, get_traits, is_random
from autoparallel.sharding import Annotation
from autoparallel.sharding.sizes import get_symbols

# These two are untuned assumptions, which the summary reports.
DEFAULT_TRIP_COUNT = 16
"""The trip count of a loop whose count is not known."""
BRANCH_PROBABILITY = 0.5
"""The probability of each branch of an If."""
_UNBOUNDED_TRIP_COUNT = 2**31 - 1  # the trip count that exporters write for a loop that ends only by its condition


type _Values = Sequence[ir.Value]


def build_graph(request: Request, with_routing: bool = True) -> PlanGraph:
    """Return the graph of `request.program`. If `with_routing` is False, do not search for routed rows."""
    return _PlanGraphBuilder(request).build(with_routing)


class _PlanGraphBuilder:
    """Nodes and tensors refer to each other, so both are created with empty mappings that are filled in later."""

    def __init__(self, request: Request) -> None:
        self._request, self._facts = request, request.program.facts
        program, mesh, texts = request.program, request.mesh, request.annotations
        self._annotations = {value: parse_annotation(program, mesh, value, text) for value, text in texts.items()}
        # Values that define a size symbol are live, because ranks read that size from their shapes.
        self._live = {*self._annotations, *(value for value, _ in self._facts.symbol_origins.values())}
        self._signatures: dict[object, Signature] = {}
        self._nodes: list[PlanNode] = []
        self._tensors: list[Tensor] = []
        self._visible: dict[ir.Value, Tensor] = {}
        self._live_ops: set[ir.Node] = set()
        self._repeats: dict[ir.Graph, float] = {}
        self._routing = Routing()
        self._next_values = program.training_step.next_values if program.training_step else {}

    def build(self, with_routing: bool) -> PlanGraph:
        request, main = self._request, self._request.program.main_block
        self._mark_live(main)
        if with_routing:
            source = RoutingInput(request.program, request.batch, self._live, self._annotations, self._get_signature)
            self._routing = find_routing(source)
        self._repeats[main.graph] = 1
        inputs = {value: self._add_source(NodeKind.INPUT, value, main) for value in main.inputs}
        self._add_block(main)
        outputs, new_states = {}, {*request.states.values(), *self._next_values.values()}
        for index, value in enumerate(main.outputs):
            role = ValueRole.STATE if value in new_states else None
            output_signature = self._build_output_signature(value)
            annotation = self._annotations.get(value)
            outputs[value] = node = self._add_node(NodeKind.OUTPUT, output_signature, main, annotation, role=role)
            self._add_operand(node, 0, value, Slot(main.graph, index), main)
        states = tuple((inputs[old], outputs[new]) for old, new in {**request.states, **self._next_values}.items())
        routed_sizes = frozenset(self._routing.sizes)
        step = request.program.training_step
        loss_and_gradient_ops = frozenset(step.accumulated_nodes if step else ())
        nodes, tensors = tuple(self._nodes), tuple(self._tensors)
        live_ops, repeats = frozenset(self._live_ops), FrozenDict(self._repeats)
        return PlanGraph(nodes, tensors, live_ops, repeats, routed_sizes, states, loss_and_gradient_ops)

    def _mark_live(self, block: Block) -> None:
        """Add to `_live` the values on which the outputs of `block`, or values that are already live, depend."""
        self._live.update(block.outputs)
        for op in reversed(block.graph):
            bodies = block.get_bodies(op).values()
            if self._live.isdisjoint(op.outputs) and not any(map(self._contains_annotation, bodies)):
                continue
            self._live.update(op.outputs)
            reads_all_inputs = bodies or _is_pairwise(op)
            read_flags = op.inputs if reads_all_inputs else self._get_signature(op).inputs
            self._live.update(value for value, is_read in zip(op.inputs, read_flags) if value and is_read)
            for body in bodies:
                self._mark_live(body)
                if not is_control_flow(op):  # its bodies are copied unchanged
                    self._live.update(body.captures)

    def _contains_annotation(self, body: Block) -> bool:
        return any(value in self._annotations for block in body.walk() for value in block.defined_values)

    # Nodes

    def _add_block(self, block: Block) -> None:
        for value in block.graph.initializers.values():
            if value in self._live:
                self._add_source(NodeKind.INITIALIZER, value, block)
        for op in block:
            if self._live.isdisjoint(op.outputs):
                continue
            self._live_ops.add(op)
            if _is_pairwise(op):
                self._add_pairs(op, block)
            elif is_if(op):
                self._add_branches(op, block)
            elif is_loop(op):
                self._add_loop(op, block)
            else:
                self._add_op(op, block)

    def _add_source(self, kind: NodeKind, value: ir.Value, block: Block) -> PlanNode:
        is_trained = value in self._next_values
        role = ValueRole.WEIGHT if kind is NodeKind.INITIALIZER or is_trained else self._request.get_role(value)
        any_layout = self._build_signature([], [value], "- -> *d")
        node = self._add_node(kind, any_layout, block, self._annotations.get(value), role=role, is_resident=is_trained)
        self._add_result(node, 0, value, block)
        return node

    def _add_op(self, op: ir.Node, block: Block) -> None:
        for body in block.get_bodies(op).values():
            for index, captured in enumerate(body.captures):
                self._require_replicated(captured, Slot(body.graph, index), block, None)
        node = self._add_node(NodeKind.OP, self._routing.signatures.get(op) or self._get_signature(op), block, op=op)
        for position, (value, is_read) in enumerate(zip(op.inputs, node.signature.inputs)):
            if value and is_read:
                self._add_operand(node, position, value, Slot(op, position), block)
        for position, result in enumerate(op.outputs, len(op.inputs)):
            self._add_result(node, position, result, block)

    def _add_pairs(self, op: ir.Node, block: Block) -> None:
        if len(op.inputs) != len(op.outputs) or not all(op.inputs):
            raise InputError(f"{block.path}: {describe_node(op)} must have one input for each output")
        pairs = []
        for position, (value, result) in enumerate(zip(filter(None, op.inputs), op.outputs)):
            pairs.append(self._add_node(NodeKind.PAIR, self._build_signature([value], [result], "*d -> *d"), block))
            self._add_operand(pairs[-1], 0, value, Slot(op, position), block)
        for pair, result in zip(pairs, op.outputs):
            self._add_result(pair, 1, result, block)

    def _add_branches(self, op: ir.Node, block: Block) -> None:
        self._require_replicated(op.inputs[0], Slot(op, 0), block, op)
        bodies = list(block.get_bodies(op).values())
        for body in bodies:
            self._repeats[body.graph] = self._repeats[block.graph] * BRANCH_PROBABILITY
            self._add_block(body)
        for index, result in enumerate(op.outputs):
            values = [body.outputs[index] for body in bodies]
            result_signature = self._build_signature(values, [result], "*d, *d -> *d", loose="*d")
            node = self._add_node(NodeKind.BRANCH_RESULT, result_signature, block, owner=op)
            for position, body in enumerate(bodies):
                self._add_operand(node, position, values[position], Slot(body.graph, index), body)
            self._add_result(node, len(bodies), result, block)

    def _add_loop(self, op: ir.Node, block: Block) -> None:
        loop, body = LoopSignature.from_node(op), block.get_bodies(op)["body"]
        self._repeats[body.graph] = self._repeats[block.graph] * self._get_trip_count(op, loop)
        count_and_condition = body.inputs[:2] if has_condition(op) else ()  # a Scan has neither
        for index, value in enumerate(count_and_condition):
            self._require_replicated(op.inputs[index] if index < len(op.inputs) else None, Slot(op, index), block, op)
            counter = self._add_node(NodeKind.LOOP_COUNTER, self._build_signature([], [value], "- -> *_"), body)
            self._add_result(counter, 0, value, body)
        carries = []
        for carry in loop.carries:
            initial, current = op.inputs[carry.input_index], body.inputs[carry.input_index]
            next_value, final = body.outputs[carry.body_output_index], op.outputs[carry.output_index]
            assert initial is not None
            carry_signature = self._build_carry_signature(initial, next_value, current, final)
            node = self._add_node(NodeKind.LOOP_CARRY, carry_signature, block, owner=op)
            carries.append(node)
            self._add_operand(node, Carry.INITIAL, initial, Slot(op, carry.input_index), block)
            self._add_result(node, Carry.CURRENT, current, body, varies=_find_copy_source(next_value) is not current)
        for position, axis in loop.scanned:
            sequence, element = op.inputs[position], body.inputs[position]
            assert sequence is not None
            stacked_dims, element_dims = self._format_stack_dims(element, axis)
            slice_signature = self._build_signature([sequence], [element], f"{stacked_dims} -> {element_dims}")
            node = self._add_node(NodeKind.SCAN_SLICE, slice_signature, block, owner=op)
            self._add_operand(node, 0, sequence, Slot(op, position), block)
            self._add_result(node, 1, element, body)
        self._add_block(body)
        if has_condition(op):
            self._require_replicated(body.outputs[0], Slot(body.graph, 0), body, op)
        for node, carry in zip(carries, loop.carries):
            slot = Slot(body.graph, carry.body_output_index)
            self._add_operand(node, Carry.NEXT, body.outputs[carry.body_output_index], slot, body)
            self._add_result(node, Carry.FINAL, op.outputs[carry.output_index], block)
        for position, result, axis in loop.stacked:
            element, sequence = body.outputs[position], op.outputs[result]
            stacked_dims, element_dims = self._format_stack_dims(element, axis)
            stack_signature = self._build_signature([element], [sequence], f"{element_dims} -> {stacked_dims}")
            node = self._add_node(NodeKind.STACK, stack_signature, block, owner=op)
            self._add_operand(node, 0, element, Slot(body.graph, position), body)
            self._add_result(node, 1, sequence, block)

    def _get_trip_count(self, op: ir.Node, loop: LoopSignature) -> int:
        """Return the length of a Scan's first scanned input, or a Loop's trip count, or `DEFAULT_TRIP_COUNT`."""
        sizes = self._request.sizes
        position = loop.scanned[0].input_index if loop.scanned else 0
        operand = op.inputs[position] if op.inputs else None
        info = self._facts.infos[operand] if operand else TensorInfo()
        if loop.scanned and info.shape:
            return max(sizes(info.shape[loop.scanned[0].axis]), 1)
        count = sizes(info.contents[0]) if info.contents else DEFAULT_TRIP_COUNT
        return max(count, 1) if count < _UNBOUNDED_TRIP_COUNT else DEFAULT_TRIP_COUNT

    def _require_replicated(self, value: ir.Value | None, slot: Slot, block: Block, owner: ir.Node | None) -> None:
        if value is not None:
            kind = NodeKind.CONTROL if owner else NodeKind.CAPTURE
            replicated = self._build_signature([value], [], "*_ -> -", no_partial=True)
            node = self._add_node(kind, replicated, block, owner=owner)
            self._add_operand(node, 0, value, slot, block)

    # Signatures

    def _get_signature(self, op: ir.Node) -> Signature:
        op_facts = self._facts.ops[op]
        if op_facts not in self._signatures:
            self._signatures[op_facts] = get_signature(op_facts).specialize(self._request.mesh)
        return self._signatures[op_facts]

    def _build_output_signature(self, value: ir.Value) -> Signature:
        """Return the signature of a model output.

        The caller reassembles it knowing only the input sizes, so a dim of any other size must be split contiguously.
        """
        shape, input_symbols = self._facts.infos[value].shape or (), self._facts.declared_names.keys()
        unknown = (f"d{axis}" for axis, size in enumerate(shape) if get_symbols(size) - input_symbols)
        text = f"{format_dims(len(shape))} -> {format_dims(len(shape))}"
        return self._build_signature([value], [value], text, no_partial=True, loose=" ".join(unknown))

    def _build_carry_signature(self, initial: ir.Value, new: ir.Value, current: ir.Value, final: ir.Value) -> Signature:
        """Return a loop carry's signature. A dim that varies is not split, so that every rank knows its size."""
        infos = self._facts.infos
        shapes = [infos.get(value, infos[current]).shape or () for value in (initial, new, current, final)]
        changing = {axis: "_" for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        pair = ", ".join([format_dims(len(shapes[Carry.CURRENT]), changing)] * 2)
        return self._build_signature([initial, new], [current, final], f"{pair} -> {pair}")

    def _format_stack_dims(self, element: ir.Value, axis: int) -> tuple[str, str]:
        """Return the notation for a stack of `element` along `axis`, which is never split, and for one element."""
        rank = len(self._facts.infos[element].shape or ()) + 1
        return format_dims(rank, {axis % rank: "_"}), format_dims(rank, {axis % rank: ""})

    def _build_signature(
        self, inputs: _Values, outputs: _Values, notation: str, loose: str = "", no_partial: bool = False
    ) -> Signature:
        """Return the signature of a node that only forwards values. With `no_partial`, it rejects partial operands."""

        def get_infos(values: _Values) -> tuple[TensorInfo | None, ...]:
            infos = self._facts.infos
            return tuple(infos[value]._replace(contents=None, floats=None) if value.name else None for value in values)

        op = Op("", "", 0, (), get_infos(inputs), get_infos(outputs))
        if (key := (op, notation, no_partial)) not in self._signatures:
            linear = [] if no_partial or not inputs else [range(len(inputs))]
            try:
                self._signatures[key] = signature(op, notation, creates="*d", loose=loose, linear=linear, moves=True)
            except Unknown:
                self._signatures[key] = Signature.replicated(op)
        return self._signatures[key]

    # Node and tensor construction

    def _add_node(
        self,
        kind: NodeKind,
        open_signature: Signature,
        block: Block,
        annotation: Annotation | None = None,
        op: ir.Node | None = None,
        owner: ir.Node | None = None,
        role: ValueRole | None = None,
        is_resident: bool = False,
    ) -> PlanNode:
        closed = open_signature if annotation is None else _fix_annotated_factors(open_signature, annotation)
        repeats, is_resident = self._repeats[block.graph], is_resident or role is ValueRole.STATE
        node = PlanNode(kind, closed, open_signature, annotation, block, repeats, op, owner, role, is_resident)
        self._nodes.append(node)
        return node

    def _add_operand(self, node: PlanNode, position: int, value: ir.Value, slot: Slot | None, block: Block) -> None:
        tensor = self._visible[value]
        _insert(node.tensors, position, tensor)
        reshard_block = block.get_hoisting_target(tensor.defining_graph)
        _insert(tensor.consumers, Endpoint(node, position), self._repeats[reshard_block.graph])
        if slot:
            _insert(node.slots, position, (slot, block))

    def _add_result(self, node: PlanNode, position: int, value: ir.Value, block: Block, varies: bool = False) -> None:
        """Add `value` as a result of `node`. `varies` is True if it changes in each iteration of a loop."""
        if not value.name:
            return
        info = self._facts.infos[value]
        operands = [operand for index, operand in node.tensors.items() if index < len(node.signature.inputs)]
        from_weights = not varies and self._is_from_weights(node, operands, info)
        is_fed_or_forwarded = node.kind is NodeKind.INPUT or node.kind.is_forwarding
        is_constant = from_weights and not is_fed_or_forwarded and all(operand.is_constant for operand in operands)
        source = Endpoint(node, position)
        routed_dim = next((dim for dim, size in enumerate(info.shape or ()) if size in self._routing.sizes), None)
        tensor = Tensor(value, block.graph, source, info.itemsize, from_weights, is_constant, routed_dim, FrozenDict())
        self._tensors.append(tensor)
        self._visible[value] = tensor
        _insert(node.tensors, position, tensor)
        if value in self._annotations and node.annotation is None:
            identity = self._build_signature([value], [value], "*d -> *d", no_partial=True)
            annotated = self._add_node(NodeKind.ANNOTATION, identity, block, self._annotations[value])
            self._add_operand(annotated, 0, value, None, block)
            self._add_result(annotated, 1, value, block)

    def _is_from_weights(self, node: PlanNode, operands: Sequence[Tensor], info: TensorInfo) -> bool:
        if node.is_weight:
            return True
        has_static_shape = all(isinstance(size, int) for size in info.shape or ())
        varies_per_step = is_random(self._facts.ops[node.op]) if node.op else not operands
        return has_static_shape and not varies_per_step and all(operand.from_weights for operand in operands)


def _insert[Key, Value](mapping: FrozenDict[Key, Value], key: Key, value: Value) -> None:
    """Bypass the guard of `mapping`, which is safe until the graph is returned."""
    dict.__setitem__(mapping, key, value)


def _fix_annotated_factors(open_signature: Signature, annotation: Annotation) -> Signature:
    """Return `open_signature` with the factors that `annotation` fixes marked REPLICATED."""
    if (operand := open_signature.tensors[0]) is None:
        return open_signature
    factors = list(open_signature.factors)
    for (index,), layout in zip(operand.dims, annotation.dims):
        if layout is not None:
            factors[index] = factors[index]._replace(kind=FactorKind.REPLICATED)
    return replace(open_signature, factors=tuple(factors))


def _is_pairwise(op: ir.Node) -> bool:
    rule = get_spmd_rule(op.op_type, op.domain)
    return rule is not None and rule.pairwise


def _find_copy_source(value: ir.Value) -> ir.Value:
    """Return the value at the start of the chain of copy ops that produces `value`."""
    op = value.producer()
    source = op.inputs[0] if op and get_traits(op).primitive is Primitive.COPY else None
    return _find_copy_source(source) if source else value
