"""Finds a model's states, such as a KV cache: inputs that an output returns updated for the next step.

This is the only analysis of the graph for states. Its result is recorded in the manifest, as `StateSpec`s.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from autoparallel.ir import Program, TensorInfo
from autoparallel.ir.block import get_subgraphs, is_if
from autoparallel.rules.traits import Primitive, get_traits


def find_states(program: Program) -> dict[ir.Value, ir.Value]:
    """Return a map from each state input of `program` to the output that updates it."""
    infos, inputs = program.facts.infos, set(program.main_block.inputs)
    outputs_by_input: dict[ir.Value, list[ir.Value]] = {}
    for output in dict.fromkeys(program.main_block.outputs):
        candidates = inputs.intersection(_find_updated_sources(output, set()))
        sources = {source for source in candidates if can_feed(infos[output], infos[source])}
        if len(sources) == 1:
            outputs_by_input.setdefault(sources.pop(), []).append(output)
    updated = {source: outputs[0] for source, outputs in outputs_by_input.items() if len(outputs) == 1}
    return updated | _find_encoder_caches(program, updated)


def _find_encoder_caches(program: Program, updated: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """Return the states that a merged decoder computes only in its first step: the encoder's keys and values.

    One branch computes them. The other takes them as inputs and returns empty placeholders. No op connects an input to
    its output, so they are paired in order. A wrong pair affects only the layouts, unless the user ties that same pair.
    """
    infos, main = program.facts.infos, program.main_block
    remaining = (output for output in main.outputs if output not in updated.values())
    branches = {output: _find_placeholder_branches(program, output) for output in remaining}
    outputs = [output for output, bodies in branches.items() if bodies]
    outermost = {body for bodies in branches.values() for body in bodies}
    cached_graphs = {graph for body in outermost for graph in (body, *body.subgraphs())}
    inputs = [
        value
        for value in main.inputs
        if value not in updated and value.uses() and all(node.graph in cached_graphs for node, _ in value.uses())
        if any(can_feed(infos[output], infos[value]) for output in outputs)
    ]
    pairs = dict(zip(inputs, outputs))
    are_compatible = all(can_feed(infos[output], infos[value]) for value, output in pairs.items())
    return pairs if len(inputs) == len(outputs) and are_compatible else {}


def _find_placeholder_branches(program: Program, value: ir.Value) -> list[ir.Graph]:
    """Return the branches of the producer of `value` that return an empty tensor for it."""
    node = value.producer()
    if node is None or not is_if(node):
        return []
    index, infos = node.outputs.index(value), program.facts.infos
    return [body for body in get_subgraphs(node).values() if 0 in (infos[body.outputs[index]].shape or ())]


def can_feed(output_info: TensorInfo, input_info: TensorInfo) -> bool:
    """Return True if the output's type and static dims allow it to be fed as the input in the next step."""
    if output_info.dtype != input_info.dtype or output_info.shape is None or input_info.shape is None:
        return False
    static = [(a, b) for a, b in zip(output_info.shape, input_info.shape) if isinstance(a, int) and isinstance(b, int)]
    return len(output_info.shape) == len(input_info.shape) and all(a == b for a, b in static)


def _find_updated_sources(
    value: ir.Value, visited: set[tuple[ir.Value, bool]], is_updated: bool = False
) -> Iterator[ir.Value]:
    """Yield the graph inputs and initializers whose elements reach `value` through at least one update."""
    if (value, is_updated) in visited:
        return
    visited.add((value, is_updated))
    node = value.producer()
    if node is None:
        yield from [value] if is_updated else []
        return
    index, traits = node.outputs.index(value), get_traits(node)
    if is_if(node):
        sources = [(body.outputs[index], is_updated) for body in get_subgraphs(node).values()]
    elif index in traits.states:
        sources = [(source, True) for source in node.inputs[traits.states[index] :][:1] if source]
    else:
        # Appending to an input updates it only if the step also consumes the result.
        is_used = len(value.uses()) + value.is_graph_output() > 1
        appends = traits.primitive is Primitive.CONCATENATE and is_used
        operands = enumerate(node.inputs)
        moved = ((position, source) for position, source in operands if source and position in traits.moved_operands)
        sources = [(source, is_updated or (appends and position == 0)) for position, source in moved]
    for source, has_been_updated in sources:
        yield from _find_updated_sources(source, visited, has_been_updated)
