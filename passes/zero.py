"""ZeRO: shards the optimizer state, gradients and weights of a training step across its replicas."""

from itertools import count

import onnx_ir as ir

import autoparallel as ap
from autoparallel.pass_api import Phase, TrainingStepInfo, get_phase

from .steps import RANDOM_OP_PREFIXES, clone_node, get_training_step

STAGES = (0, 1, 2, 3)


@ap.register_pass("zero")
class Zero(ap.Pass):
    """Stage 1 shards the optimizer state, 2 also the gradients, and 3 also the weights. None uses the lowest that fits.

    The planner assigns the layouts of each stage. For stage 3 this pass gives each consumer a separate copy of its
    weight, so that the gathered tensor is freed after that consumer.
    """

    works_on = "source"

    def __init__(self, stage: int | None = None) -> None:
        self.stages = STAGES if stage is None else (stage,)

    def run(self, program: ap.Program) -> bool:
        step = get_training_step(program)
        step.zero_stages = self.stages
        if 3 not in self.stages:
            return False
        _WeightCopier(program, step).run()
        program.main_block.remove_dead_nodes(program.pinned)
        return True


class _WeightCopier:
    def __init__(self, program: ap.Program, step: TrainingStepInfo) -> None:
        self._program, self._copy_ids = program, count()
        self._parameters = {entry.weight: entry for entry in step.parameters if _is_matrix(entry.weight)}
        self._derived_weights = set(self._parameters)
        """The weights, and what is computed from them and from constants alone, such as a cast or a transpose."""
        self._loop_bodies = {block.graph for block in program.blocks if block.is_loop_body}
        self._copies: dict[tuple[ir.Value, ir.Node], ir.Value] = {}  # keyed by (original, consumer)

    def run(self) -> None:
        for block in self._program.blocks:
            for node in [node for node in block if get_phase(node) is not Phase.UPDATE]:
                if self._is_weight_transform(node, block):
                    self._derived_weights.update(node.outputs)
                    continue
                for index, value in enumerate(node.inputs):
                    if value and value in self._derived_weights:
                        node.replace_input_with(index, self._copy(value, _get_outermost_loop(node, block)))

    def _is_weight_transform(self, node: ir.Node, block: ap.Block) -> bool:
        operands = set(filter(None, node.inputs))
        # A copy is inserted before the loop, where the body's constants are not in scope.
        others = operands - self._derived_weights
        are_constant = all(value.is_initializer() and value.graph not in self._loop_bodies for value in others)
        can_clone = not block.get_bodies(node) and len(node.outputs) == 1 and not node.outputs[0].is_graph_output()
        is_random = node.op_type.startswith(RANDOM_OP_PREFIXES)
        return bool(operands & self._derived_weights) and are_constant and can_clone and not is_random

    def _copy(self, value: ir.Value, consumer: ir.Node) -> ir.Value:
        if (value, consumer) in self._copies:
            return self._copies[value, consumer]
        suffix, producer = f"copy{next(self._copy_ids)}", value.producer()
        if producer is None:
            result = ir.Value(name=f"{value.name}/{suffix}", type=value.type)
            node = ir.node("Identity", [value], outputs=[result], metadata_props=dict(consumer.metadata_props))
            self._parameters[value].weight_copies.append(node)
        else:
            copies = {x: self._copy(x, consumer) for x in filter(None, producer.inputs) if x in self._derived_weights}
            inputs = [operand and copies.get(operand, operand) for operand in producer.inputs]
            node = clone_node(producer, inputs, consumer.metadata_props, suffix)
        consumer.prepend(node)
        return self._copies.setdefault((value, consumer), node.outputs[0])


def _is_matrix(weight: ir.Value) -> bool:
    return sum(size != 1 for size in weight.shape or ()) > 1


def _get_outermost_loop(node: ir.Node, block: ap.Block) -> ir.Node:
    """Return the outermost loop around `node`, or else `node`, so that a weight is gathered once for all iterations."""
    while block.is_loop_body and block.owner and block.parent:
        node, block = block.owner, block.parent
    return node
