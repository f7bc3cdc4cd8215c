"""Gradients of If, Loop and Scan. The backward pass of each is another op of the same type.

The backward body recomputes the forward body and then differentiates it, so a loop saves only its carried values.
"""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from autoparallel.autodiff.activity import get_consumed_values, propagate_activity
from autoparallel.autodiff.builder import SymbolicTensor
from autoparallel.autodiff.replay import replay
from autoparallel.autodiff.tape import Backward, Tape
from autoparallel.ir import Block, TensorInfo, Unknown
from autoparallel.ir.block import get_subgraphs, new_graph
from autoparallel.ir.control_flow import CarriedValue, LoopSignature, has_condition
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import symbol

_COUNTER, _CONDITION = TensorInfo(ir.DataType.INT64, ()), TensorInfo(ir.DataType.BOOL, ())


class _BackwardBody:
    """A subgraph of the backward op. `copies` maps each forward value to its recomputed copy."""

    def __init__(self, outer: Tape, name: str) -> None:
        self.builder = outer.builder.create_child(new_graph(name))
        self.tape = Tape(self.builder, outer.active)
        self.copies: dict[ir.Value, ir.Value] = {}

    def bind_input(self, original: ir.Value, tensor: SymbolicTensor) -> None:
        self.copies[original] = tensor.value
        self.builder.infos[tensor.value] = self.builder.infos[original]
        if original in self.tape.active:
            self.tape.active.add(tensor.value)

    def differentiate(
        self, forward: ir.Graph, seeds: Iterable[tuple[ir.Value, SymbolicTensor]], backward: Backward
    ) -> None:
        """Recompute and differentiate `forward`. `seeds` pairs its outputs with their cotangents."""
        nodes = replay(self.builder, forward, self.copies)
        propagate_activity(nodes, self.tape.active, self.builder.infos)
        for output, cotangent in seeds:
            copy = self.builder.wrap_value(self.copies[output])
            if copy.value in self.tape.active:
                self.tape.add(copy.value, cotangent.with_builder(self.builder).reshape_as(copy))
        backward(self.tape, nodes)


def differentiate_if(tape: Tape, node: ir.Node, backward: Backward) -> None:
    captured = [value for value in dict.fromkeys(get_consumed_values(node)) if value in tape.active]
    cotangents = [tape.get_cotangent(result) for result in node.outputs]
    bodies = {name: _BackwardBody(tape, name) for name in get_subgraphs(node)}
    for name, forward in get_subgraphs(node).items():
        seeds = [(output, cotangent) for output, cotangent in zip(forward.outputs, cotangents) if cotangent]
        bodies[name].differentiate(forward, seeds, backward)
    with_gradient = [value for value in captured if any(body.tape.terms.get(value) for body in bodies.values())]
    if not with_gradient:
        return
    graphs = {
        name: body.builder.finish_body(map(body.tape.get_cotangent_or_zeros, with_gradient))
        for name, body in bodies.items()
    }
    infos = [tape.builder.infos[output] for output in graphs["then_branch"].outputs]
    condition = tape.builder.wrap_value(node.inputs[0])  # type: ignore[arg-type]
    for value, gradient in zip(with_gradient, tape.builder.emit_control_flow("If", [condition], infos, **graphs)):
        tape.add(value, gradient)


class _BackwardLoop:
    """Runs the iterations in reverse, carrying the cotangents of carried values and gradient sums of captured ones."""

    def __init__(self, tape: Tape, node: ir.Node) -> None:
        self.tape, self.node, self.builder = tape, node, tape.builder
        self.forward, self.signature = get_subgraphs(node)["body"], LoopSignature.from_node(node)
        self.body = _BackwardBody(tape, "body")
        inputs = self.forward.inputs
        self.carries = [carry for carry in self.signature.carries if inputs[carry.input_index] in tape.active]
        self.captured = [value for value in Block(self.forward).captures if value in tape.active]
        cotangents = {stack: tape.get_cotangent(node.outputs[stack.output_index]) for stack in self.signature.stacked}
        self.stack_cotangents = {stack: cotangent for stack, cotangent in cotangents.items() if cotangent}
        self.initial = [tape.get_cotangent_or_zeros(node.outputs[carry.output_index]) for carry in self.carries]
        self.initial += map(tape.make_zeros, self.captured)
        self._trip_count = symbol(self.builder.make_unique_name("trips"))

    def save_carry(self, carry: CarriedValue) -> SymbolicTensor:
        """Return the value of `carry` at the start of each forward iteration, stacked."""
        value = self.forward.inputs[carry.input_index]
        info, initial_info = self.builder.infos[value], self.builder.infos[self.node.inputs[carry.input_index]]  # type: ignore[index]
        may_change = has_condition(self.node) and info.shape != initial_info.shape  # ONNX does not allow it in a Scan
        if info.shape is None or may_change:
            raise Unknown(f"the carried value '{value.name}' is not a tensor of the same shape in every iteration")
        return self.add_scan_output(value, self._trip_count)

    def add_scan_output(self, value: ir.Value, trip_count: Size) -> SymbolicTensor:
        """Add an output to the forward loop that stacks `value` over all iterations, and return it."""
        info, child = self.builder.infos[value], self.builder.create_child(self.forward)
        child.metadata = self.node.metadata_props
        self.forward.outputs.append(child.wrap_value(value).op("Identity").value)
        self.node.resize_outputs(len(self.node.outputs) + 1)
        result = self.node.outputs[-1]
        result.name = self.builder.make_unique_name(f"{value.name}/saved")
        self.builder.set_info(result, TensorInfo(info.dtype, (trip_count, *(info.shape or ()))))
        for name in {"scan_output_axes", "scan_output_directions"}.intersection(self.node.attributes):
            self.node.attributes.add(ir.AttrInt64s(name, [*self.node.attributes[name].as_ints(), 0]))
        return self.builder.wrap_value(result)

    def add_carried_inputs(self) -> list[SymbolicTensor]:
        return [self.body.builder.add_input("cotangent", tensor.info) for tensor in self.initial]

    def emit_iteration(
        self, carried: Sequence[SymbolicTensor], slices: Iterable[SymbolicTensor], backward: Backward
    ) -> list[SymbolicTensor]:
        """Emit one iteration and return the next carried values. `slices` are its slices of `stack_cotangents`."""
        outputs = [self.forward.outputs[carry.body_output_index] for carry in self.carries]
        outputs += [self.forward.outputs[stack.body_output_index] for stack in self.stack_cotangents]
        cotangents, sums = carried[: len(self.carries)], carried[len(self.carries) :]
        self.body.differentiate(self.forward, zip(outputs, [*cotangents, *slices]), backward)
        input_cotangents = [self.get_input_cotangent(carry.input_index) for carry in self.carries]
        increments = map(self.body.tape.get_cotangent, self.captured)
        return [*input_cotangents, *(total + tensor if tensor else total for total, tensor in zip(sums, increments))]

    def get_input_cotangent(self, index: int) -> SymbolicTensor:
        return self.body.tape.get_cotangent_or_zeros(self.body.copies[self.forward.inputs[index]])

    def record_gradients(self, results: Iterable[SymbolicTensor], scanned: Sequence[int] = ()) -> None:
        """Add the backward loop's `results` to the outer tape. `scanned` has the indices of the active scan inputs."""
        initial_values = [self.node.inputs[carry.input_index] for carry in self.carries]
        scan_inputs = [self.node.inputs[index] for index in scanned]
        for value, gradient in zip([*initial_values, *self.captured, *scan_inputs], results):
            self.tape.add(value, gradient)


def differentiate_loop(tape: Tape, node: ir.Node, backward: Backward) -> None:
    (_emit_backward_loop if has_condition(node) else _emit_backward_scan)(_BackwardLoop(tape, node), backward)


def _emit_backward_loop(loop: _BackwardLoop, backward: Backward) -> None:
    builder, body, forward = loop.builder, loop.body, loop.forward
    stacks = [loop.save_carry(carry) for carry in loop.signature.carries]
    counters = loop.add_scan_output(forward.inputs[0], symbol(builder.make_unique_name("trips")))
    trip_count = counters.op("Size")  # the loop condition may have stopped the loop early
    counter, condition = body.builder.add_input("trip", _COUNTER), body.builder.add_input("going", _CONDITION)
    carried = loop.add_carried_inputs()
    iteration = (trip_count - 1).with_builder(body.builder) - counter
    for original, tensor in zip(forward.inputs, (iteration, condition)):
        body.bind_input(original, tensor.reshape_as(body.builder.wrap_value(original)) if original.uses() else tensor)
    for carry, stack in zip(loop.signature.carries, stacks):
        body.bind_input(forward.inputs[carry.input_index], stack.with_builder(body.builder).gather(iteration))
    slices = [cotangent.with_builder(body.builder).gather(iteration) for cotangent in loop.stack_cotangents.values()]
    graph = body.builder.finish_body([condition, *loop.emit_iteration(carried, slices, backward)])
    infos = [tensor.info for tensor in loop.initial]
    loop.record_gradients(builder.emit_control_flow("Loop", [trip_count, None, *loop.initial], infos, body=graph))


def _emit_backward_scan(loop: _BackwardLoop, backward: Backward) -> None:
    builder, body, node, signature = loop.builder, loop.body, loop.node, loop.signature
    input_directions = _get_scan_directions(node, "input", [entry.input_index for entry in signature.scanned])
    output_directions = _get_scan_directions(node, "output", [entry.output_index for entry in signature.stacked])
    carried = loop.add_carried_inputs()
    # Each scanned tensor, with its axis and its direction in the forward Scan.
    scanned = [(loop.save_carry(carry), 0, 0) for carry in signature.carries]
    for index, axis in signature.scanned:
        scanned.append((builder.wrap_value(node.inputs[index]), axis, input_directions[index]))  # type: ignore[arg-type]
    for original in loop.forward.inputs:
        body.bind_input(original, body.builder.add_input("slice", builder.infos[original]))
    slices = []
    for stacked, cotangent in loop.stack_cotangents.items():
        scanned.append((cotangent, stacked.axis, output_directions[stacked.output_index]))
        shape = builder.infos[loop.forward.outputs[stacked.body_output_index]].shape
        slices.append(body.builder.add_input("cotangent", TensorInfo(cotangent.dtype, shape)))
    next_carried = loop.emit_iteration(carried, slices, backward)
    active_scans = [entry for entry in signature.scanned if node.inputs[entry.input_index] in loop.tape.active]
    gradients = [loop.get_input_cotangent(entry.input_index) for entry in active_scans]
    infos = [tensor.info for tensor in loop.initial]
    infos += [TensorInfo(dx.dtype, scanned[entry.input_index][0].shape) for entry, dx in zip(active_scans, gradients)]
    results = builder.emit_control_flow(
        "Scan",
        [*loop.initial, *(tensor for tensor, _, _ in scanned)],
        infos,
        body=body.builder.finish_body([*next_carried, *gradients]),
        num_scan_inputs=len(scanned),
        scan_input_axes=[axis for _, axis, _ in scanned],
        scan_input_directions=[1 - direction for _, _, direction in scanned],
        scan_output_axes=[entry.axis for entry in active_scans],
        scan_output_directions=[1 - input_directions[entry.input_index] for entry in active_scans],
    )
    loop.record_gradients(results, [entry.input_index for entry in active_scans])


def _get_scan_directions(scan: ir.Node, kind: str, indices: Sequence[int]) -> Mapping[int, int]:
    return dict(zip(indices, scan.attributes.get_ints(f"scan_{kind}_directions", [0] * len(indices))))
