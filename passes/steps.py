"""Helpers shared by the passes on a training step."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import BARRIER, DOMAIN, ROUNDING, Phase, TrainingStepInfo

RANDOM_OP_PREFIXES = ("Random", "Dropout", "Bernoulli", "Multinomial")
"""Prefixes of the op types whose results differ between runs."""


def get_training_step(program: ap.Program) -> TrainingStepInfo:
    """Return `program.training_step`, or raise AutoParallelError if `program` is not a training step."""
    if program.training_step is None:
        raise ap.AutoParallelError("this pass needs a training step: give --train with --zero or --recompute")
    return program.training_step


def clone_node(node: ir.Node, inputs: Sequence[ir.Value | None], metadata: Mapping[str, str], suffix: str) -> ir.Node:
    """Return a copy of `node`, which must have no subgraph. `suffix` makes the names of its outputs unique."""
    results = [ir.Value(name=value.name and f"{value.name}/{suffix}", type=value.type) for value in node.outputs]
    copy = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=results)
    copy.metadata_props.update({key: value for key, value in metadata.items() if key != ROUNDING})
    if rounding := node.metadata_props.get(ROUNDING):
        copy.metadata_props[ROUNDING] = rounding
    return copy


def find_phase_barrier(phase: Phase, graph: ir.Graph) -> ir.Node:
    """Return the barrier that starts `phase` in a rank's program."""
    barriers = (node for node in graph if (node.domain, node.op_type) == (DOMAIN, BARRIER))
    return next(node for node in barriers if node.attributes.get_string("section") == phase)


def find_micro_batch_terms(graph: ir.Graph, step: TrainingStepInfo) -> list[ir.Value]:
    """Return a rank's shards of the loss and of the gradient terms that one micro-batch produces."""
    names = {node.outputs[0].name for node in step.accumulated_nodes}
    barrier = find_phase_barrier(Phase.REDUCE, graph)  # after it, a stage may receive a sum with its term's name
    nodes = takewhile(lambda node: node is not barrier, graph)
    return [value for node in nodes for value in node.outputs if value.name in names]
