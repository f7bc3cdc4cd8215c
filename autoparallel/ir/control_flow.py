"""How the inputs and outputs of If, Loop and Scan correspond to those of their bodies, and validation of bodies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.ir.block import Block, describe_node, get_subgraphs, is_control_flow


class CarriedValue(NamedTuple):
    """The indices of one loop-carried value. `input_index` applies to both the node's inputs and the body's."""

    input_index: int
    body_output_index: int
    output_index: int


class ScanInput(NamedTuple):
    """An input that a Scan slices along `axis`, one slice per iteration."""

    input_index: int
    axis: int


class StackedOutput(NamedTuple):
    """An output that stacks one body output per iteration along `axis`."""

    body_output_index: int
    output_index: int
    axis: int


class LoopSignature(NamedTuple):
    """The inputs and outputs of a Loop or a Scan, in a form that is common to both."""

    carries: tuple[CarriedValue, ...]
    scanned: tuple[ScanInput, ...]
    stacked: tuple[StackedOutput, ...]

    @classmethod
    def from_node(cls, node: ir.Node) -> LoopSignature:
        body = node.attributes["body"].as_graph()
        # A Loop's inputs start with the trip count and the condition, and its body's outputs with the condition.
        first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
        scan_count = node.attributes.get_int("num_scan_inputs", 0)
        carry_count = len(body.inputs) - first_input - scan_count
        first_stacked = first_output + carry_count
        in_axes = node.attributes.get_ints("scan_input_axes", [0] * scan_count)
        out_axes = node.attributes.get_ints("scan_output_axes", [0] * (len(body.outputs) - first_stacked))
        return cls(
            tuple(CarriedValue(first_input + i, first_output + i, i) for i in range(carry_count)),
            tuple(ScanInput(carry_count + i, axis) for i, axis in enumerate(in_axes)),
            tuple(StackedOutput(first_stacked + i, carry_count + i, axis) for i, axis in enumerate(out_axes)),
        )


def has_condition(loop: ir.Node) -> bool:
    """Return True for a Loop, whose carried values follow a trip count and a condition. A Scan has neither."""
    return loop.op_type == "Loop"


def is_trip_count(node: ir.Node, input_index: int) -> bool:
    return is_control_flow(node) and has_condition(node) and input_index == 0


def iter_body_input_sources(owner: ir.Node, value: ir.Value) -> Iterator[ir.Value | None]:
    """Yield the values from which the loop `owner` takes the input `value` of its body."""
    body, carries = get_subgraphs(owner)["body"], LoopSignature.from_node(owner).carries
    index = body.inputs.index(value)
    if owner.op_type == "Loop" and index < 2:
        return  # the iteration counter, and the condition, which is true whenever the body runs
    yield owner.inputs[index]
    yield from (body.outputs[carry.body_output_index] for carry in carries if carry.input_index == index)


def iter_output_sources(node: ir.Node, value: ir.Value) -> Iterator[ir.Value | None]:
    """Yield the values on which the output `value` of the control-flow `node` directly depends."""
    bodies = get_subgraphs(node)
    index = node.outputs.index(value)
    if node.op_type == "If":
        yield from (node.inputs[0], *(body.outputs[index] for body in bodies.values()))
        return
    body, signature = bodies["body"], LoopSignature.from_node(node)
    if node.op_type == "Loop":
        yield from (*node.inputs[:2], body.outputs[0])
    yield from (node.inputs[scanned.input_index] for scanned in signature.scanned[:1])  # it determines the trip count
    yield from (body.inputs[carry.input_index] for carry in signature.carries if carry.output_index == index)
    yield from (body.outputs[stack.body_output_index] for stack in signature.stacked if stack.output_index == index)


def check_control_flow(main: Block) -> None:
    """Raise InputError if a body of an If, Loop or Scan in `main` is missing or does not match its node."""
    for block in main.walk():
        for node in filter(is_control_flow, block):
            bodies = block.get_bodies(node)
            for name in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
                if name not in bodies:
                    raise InputError(f"{block.path}: {describe_node(node)} has no {name}")
                if mismatch := _find_body_mismatch(node, bodies[name]):
                    raise InputError(f"{bodies[name].path}: {mismatch}")


def _find_body_mismatch(node: ir.Node, body: Block) -> str | None:
    def compare_count(kind: str, values: Sequence[object], expected_count: int) -> str | None:
        return None if len(values) == expected_count else f"expected {expected_count} {kind}, got {len(values)}"

    if node.op_type == "If":
        if len(node.inputs) != 1 or node.inputs[0] is None:
            return "its If needs exactly one input, the condition"
        return compare_count("inputs", body.inputs, 0) or compare_count("outputs", body.outputs, len(node.outputs))
    is_loop = node.op_type == "Loop"
    scan_count = node.attributes.get_int("num_scan_inputs", 0)
    if not is_loop and not 0 < scan_count <= len(node.inputs):
        return f"its Scan has {len(node.inputs)} inputs, but num_scan_inputs is {scan_count}"
    if None in node.inputs[2 * is_loop :]:
        return f"its {node.op_type} omits a carried or scanned input"
    carry_count = max(len(node.inputs) - 2, 0) if is_loop else len(node.inputs) - scan_count
    if len(node.outputs) < carry_count:
        return f"its {node.op_type} carries {carry_count} values but has only {len(node.outputs)} outputs"
    for name, count in (("input", scan_count), ("output", len(node.outputs) - carry_count)):
        for attribute in (f"scan_{name}_axes", f"scan_{name}_directions"):
            if len(node.attributes.get_ints(attribute, [0] * count)) != count:
                return f"its Scan has {count} scan {name}s, but {attribute} has a different length"
    input_count, output_count = carry_count + (2 if is_loop else scan_count), len(node.outputs) + is_loop
    return compare_count("inputs", body.inputs, input_count) or compare_count("outputs", body.outputs, output_count)
