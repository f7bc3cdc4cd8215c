"""Activation checkpointing: keeps a few forward activations, and recomputes the others in the backward pass."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import ANCHOR, SECTION, Phase, get_phase

from .editing import DYNAMIC_SIZE
from .steps import RANDOM_OP_PREFIXES, clone_node, get_training_step


@ap.register_pass("recompute")
class Recompute(ap.Pass):
    """Cut the forward pass into segments, and keep only the values that cross a cut or are in the last segment.

    If, Loop and Scan are unchanged, because their backward pass reruns the body anyway.
    """

    works_on = "source"

    def run(self, program: ap.Program) -> bool:
        get_training_step(program)
        main = program.main_block
        forward_nodes = [node for node in main if SECTION not in node.metadata_props]  # without the loss
        cuts = _choose_cuts(program, forward_nodes)
        segments = {node: bisect_right(cuts, index) for index, node in enumerate(forward_nodes)}
        dropped = {
            value
            for node, segment in segments.items()
            if segment < len(cuts) and _can_recompute(program, node)
            for value in node.outputs
            if _estimate_bytes(program, value) and value not in program.pinned
        }
        for node in (node for node in main if get_phase(node) is Phase.FORWARD):
            operands = main.get_used_values(node)
            dropped -= {value for value in operands if segments.get(value.producer() or node) != segments.get(node)}
        recomputed: dict[ir.Value, ir.Value] = {}

        def recompute(activation: ir.Value, consumer: ir.Node) -> None:
            pending = [activation]
            while pending:
                producer = pending[-1].producer()
                assert producer is not None
                if missing := [value for value in producer.inputs if value in dropped and value not in recomputed]:
                    pending += missing
                elif pending.pop() not in recomputed:
                    anchor = next(output.name for output in producer.outputs if output.name)
                    metadata = {SECTION: Phase.BACKWARD.value, ANCHOR: anchor}
                    inputs = [operand and recomputed.get(operand, operand) for operand in producer.inputs]
                    consumer.prepend(copy := clone_node(producer, inputs, metadata, "recomputed"))
                    recomputed.update(pair for pair in zip(producer.outputs, copy.outputs) if pair[0] in dropped)

        for outer in [node for node in main if get_phase(node) is Phase.BACKWARD]:
            for node in main.get_nested_nodes(outer):
                for position, value in enumerate(node.inputs):
                    if value in dropped:
                        recompute(value, outer)
                        node.replace_input_with(position, recomputed[value])
        return bool(recomputed)


def _choose_cuts(program: ap.Program, forward_nodes: Sequence[ir.Node]) -> list[int]:
    """Return the index in `forward_nodes` at which each segment after the first starts.

    With n segments, memory holds n cuts and 1/n of the activations, which is minimal at n = sqrt(activations / cut).
    """
    main, indices = program.main_block, {node: index for index, node in enumerate(forward_nodes)}
    saved = {value for node in main if get_phase(node) is Phase.BACKWARD for value in main.get_used_values(node)}
    last_uses = {value: index for index, node in enumerate(forward_nodes) for value in main.get_used_values(node)}
    deltas = [0] * (len(forward_nodes) + 1)
    for value, last in last_uses.items():
        if (producer := value.producer()) in indices:
            deltas[indices[producer] + 1] += _estimate_bytes(program, value)
            deltas[last + 1] -= _estimate_bytes(program, value)
    live_bytes = list(accumulate(deltas))
    saved_results = (saved.intersection(node.outputs) for node in forward_nodes)
    saved_bytes = (sum(_estimate_bytes(program, value) for value in results) for results in saved_results)
    prefix_bytes = list(accumulate(saved_bytes, initial=0))
    cut_sizes = sorted(size for size, prefix in zip(live_bytes, prefix_bytes) if size and prefix)
    if not cut_sizes:
        return []
    small_cut = cut_sizes[len(cut_sizes) // 10]  # the minimum is often only a mask, before the first layer
    segment_bytes = prefix_bytes[-1] / max(round(math.sqrt(prefix_bytes[-1] / small_cut)), 1)
    cuts = [0]
    while (start := prefix_bytes[cuts[-1]]) + segment_bytes < prefix_bytes[-1]:
        first = bisect_right(prefix_bytes, start + segment_bytes / 2)
        stop = min(max(bisect_right(prefix_bytes, start + segment_bytes * 3 / 2), first + 1), len(forward_nodes))
        if first >= stop:
            break
        costs = [(live_bytes[i], abs(prefix_bytes[i] - start - segment_bytes), i) for i in range(first, stop)]
        *_, best_index = min(costs)
        cuts.append(best_index)
    return cuts[1:]


def _estimate_bytes(program: ap.Program, value: ir.Value) -> int:
    """Return the size of `value` in bytes, or 0 if it is shape arithmetic or has an unknown shape."""
    info = program.facts.infos.get(value)
    if info is None or info.shape is None or info.contents is not None:
        return 0
    return int(math.prod(size if isinstance(size, int) else DYNAMIC_SIZE for size in info.shape) * info.itemsize)


def _can_recompute(program: ap.Program, node: ir.Node) -> bool:
    op = program.facts.ops.get(node)
    if op is None or op.introduces_symbols or program.main_block.get_bodies(node):
        return False
    return ap.get_spmd_rule(node.op_type, node.domain) is not None and not node.op_type.startswith(RANDOM_OP_PREFIXES)
