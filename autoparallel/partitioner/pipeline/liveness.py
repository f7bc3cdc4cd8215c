"""Liveness analysis per stage: which parts of an all-stage program each stage runs, and which values it receives.

A value that is tagged with stages is produced there, and is sent to any other stage that reads it. An untagged value,
such as an input, a weight or a size, is produced on every stage that reads it. A stage runs an If, Loop or Scan if it
runs any node inside it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import Block
from autoparallel.ir.block import get_subgraphs, is_control_flow
from autoparallel.ir.control_flow import LoopSignature
from autoparallel.partitioner.meta import PINNED, STAGES

type Consumer = ir.Node | ir.Graph
"""A node consumes its inputs. A graph consumes its outputs, after all its nodes."""


def get_producer_stages(value: ir.Value) -> tuple[int, ...]:
    """Return the stages that produce `value`, or () if it is untagged.

    A Shape node runs on the stages of its input, so that only the shape is sent and not the tensor.
    """
    node = value.producer()
    if STAGES not in value.meta and node and node.op_type == "Shape" and node.inputs[0]:
        return get_producer_stages(node.inputs[0])
    return tuple(value.meta.get(STAGES, ()))


class StageLiveness:
    """The result of the analysis of the block `main`. `output_stages` has the stages that return each of its outputs.

    Attributes:
        live: (value, stage) for each value that a stage produces itself, and (node, stage) for each node that it runs.
        transfers: For a node or the end of a graph, the (value, receiving stage) pairs that are sent just before it.
            A Send and its Recv have the same position in the all-stage program, so all ranks follow one order and
            cannot deadlock. That position is the latest possible, so that a stage sends after its own work is done.
    """

    def __init__(self, main: Block, output_stages: Iterable[Iterable[int]]) -> None:
        self.live: set[tuple[ir.Value | ir.Node, int]] = set()
        self._blocks = {block.graph: block for block in _iter_control_flow_blocks(main)}
        self._order = {node: index for graph in self._blocks for index, node in enumerate(graph)}
        self._first_consumers: dict[tuple[ir.Value, int], Consumer] = {}
        self._pending: list[tuple[ir.Value | None, int, Consumer]] = []
        for value, stages in zip(main.outputs, output_stages):
            self._pending += ((value, stage, main.graph) for stage in stages)
        # Pinned values and communication nodes are live even if nothing reads them.
        for graph, block in self._blocks.items():
            for value in block.defined_values:
                if PINNED in value.meta or ((node := value.producer()) and node.domain == DOMAIN):
                    self._pending += ((value, stage, graph) for stage in get_producer_stages(value))
        for needed_value, stage, consumer in self._pending:  # the loop appends to this worklist
            if needed_value is not None:
                self._mark_value_live(needed_value, stage, consumer)
        self.transfers: dict[Consumer, list[tuple[ir.Value, int]]] = defaultdict(list)
        for (value, stage), consumer in self._first_consumers.items():
            self.transfers[consumer].append((value, stage))

    def _mark_value_live(self, value: ir.Value, stage: int, consumer: Consumer) -> None:
        producers = get_producer_stages(value)
        if producers and stage not in producers:  # the first producer stage sends the value
            consumer = self._get_enclosing_consumer(consumer, value.graph)
            previous = self._first_consumers.setdefault((value, stage), consumer)
            self._first_consumers[value, stage] = min(previous, consumer, key=self._get_position)
            stage = producers[0]
        if (value, stage) in self.live:
            return
        self.live.add((value, stage))
        assert value.graph is not None
        if (node := value.producer()) is not None:
            self._mark_node_live(node, stage)
            if is_control_flow(node):
                self._enqueue_uses(_iter_output_uses(node, value), stage)
        elif (owner := self._blocks[value.graph].owner) is not None:
            self._mark_node_live(owner, stage)
            self._enqueue_uses(_iter_body_input_uses(owner, value), stage)

    def _mark_node_live(self, node: ir.Node | None, stage: int) -> None:
        if node is None or (node, stage) in self.live:
            return
        self.live.add((node, stage))
        assert node.graph is not None
        block = self._blocks[node.graph]
        self._mark_node_live(block.owner, stage)
        if is_control_flow(node):  # its other inputs are live only if an output that depends on them is
            self._enqueue_uses(_iter_control_uses(node), stage)
        else:
            self._enqueue_uses(((value, node) for value in block.get_used_values(node)), stage)

    def _enqueue_uses(self, uses: Iterable[tuple[ir.Value | None, Consumer]], stage: int) -> None:
        self._pending += ((value, stage, consumer) for value, consumer in uses)

    def _get_enclosing_consumer(self, consumer: Consumer, graph: ir.Graph | None) -> Consumer:
        """Return `consumer` if it is in `graph`, and otherwise the node of `graph` whose bodies contain it."""
        while (inner := consumer.graph if isinstance(consumer, ir.Node) else consumer) is not graph:
            assert inner is not None
            owner = self._blocks[inner].owner
            assert owner is not None
            consumer = owner
        return consumer

    def _get_position(self, consumer: Consumer) -> int:
        return self._order[consumer] if isinstance(consumer, ir.Node) else len(consumer)


def _iter_control_flow_blocks(block: Block) -> Iterator[Block]:
    """Yield `block` and, recursively, the bodies of its If, Loop and Scan nodes. Other ops' bodies are not divided."""
    yield block
    for node in filter(is_control_flow, block):
        for body in block.get_bodies(node).values():
            yield from _iter_control_flow_blocks(body)


type _Uses = Iterator[tuple[ir.Value | None, Consumer]]


def _iter_control_uses(node: ir.Node) -> _Uses:
    """Yield the values that decide whether, or how often, the bodies of `node` run, each with its consumer."""
    if node.op_type == "If":
        yield node.inputs[0], node
        return
    body = get_subgraphs(node)["body"]
    if node.op_type == "Loop":
        yield from ((value, node) for value in node.inputs[:2])
        yield body.outputs[0], body
    else:
        yield body.inputs[LoopSignature.from_node(node).scanned[0].input_index], body


def _iter_body_input_uses(loop: ir.Node, value: ir.Value) -> _Uses:
    """Yield the sources of the body input `value`: the loop's input and, if it is carried, the body's output."""
    body = get_subgraphs(loop)["body"]
    position = body.inputs.index(value)
    yield from ((initial, loop) for initial in loop.inputs[position : position + 1])
    carries = LoopSignature.from_node(loop).carries
    yield from ((body.outputs[carry.body_output_index], body) for carry in carries if carry.input_index == position)


def _iter_output_uses(node: ir.Node, value: ir.Value) -> _Uses:
    """Yield the values in the bodies of an If, a Loop or a Scan from which its output `value` comes."""
    bodies, index = get_subgraphs(node), node.outputs.index(value)
    if node.op_type == "If":
        yield from ((body.outputs[index], body) for body in bodies.values())
        return
    body, signature = bodies["body"], LoopSignature.from_node(node)
    yield from ((body.inputs[carry.input_index], body) for carry in signature.carries if carry.output_index == index)
    stacks = (stack for stack in signature.stacked if stack.output_index == index)
    yield from ((body.outputs[stack.body_output_index], body) for stack in stacks)
