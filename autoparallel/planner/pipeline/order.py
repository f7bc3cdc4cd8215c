"""Sorts the placed nodes into a linear order, in which a stage is a range and a cut is a position."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from difflib import SequenceMatcher
from itertools import groupby

from autoparallel.formats.training import Phase
from autoparallel.ir import Block
from autoparallel.ir.training_step import get_anchor
from autoparallel.plan import NodeKind, PlanNode
from autoparallel.planner.pipeline.dataflow import Dataflow
from autoparallel.rules.traits import Primitive, QuantizationRole

_MIN_WEIGHT_BYTES = 64  # a smaller initializer is assumed to be axes or a scalar, not a layer's weight; untuned

type _Group = tuple[PlanNode, ...]
"""The nodes at one position: a single node, or corresponding nodes in the branches of an If."""


class OpOrder:
    """The position of each placed node. Nodes that must not be separated by a cut share a position."""

    def __init__(self, dataflow: Dataflow) -> None:
        self.dataflow = dataflow
        placed = [node for node in dataflow.operands if node in dataflow.placed]
        self.sources = {node: dataflow.get_sources(dataflow.operands[node]) for node in placed}
        forward = [node for node in placed if node.phase is Phase.FORWARD]
        ordered = self._sort_nodes([node for node in forward if node.op and not _is_epilogue(node)], depth=0)
        self.length = max(len(ordered), 1)
        self.positions = {node: position for position, group in enumerate(ordered) for node in group}
        self._position_remaining_nodes([node for node in forward if node not in self.positions])
        self._position_backward_nodes([node for node in placed if node not in self.positions])

    def _position_backward_nodes(self, nodes: Sequence[PlanNode]) -> None:
        """Give each backward node the position of its forward node (anchor), or else that of the cotangent it reads."""
        anchors = {get_anchor(node.op): position for node, position in self.positions.items() if node.op}
        for node in nodes:
            producers = [tensor.producer for tensor in self.sources[node] if tensor.producer in self.positions]
            backward = [self.positions[producer] for producer in producers if producer.phase is Phase.BACKWARD]
            nearest = min(backward, default=max(map(self.positions.__getitem__, producers), default=0))
            self.positions[node] = anchors.get(get_anchor(node.op), nearest) if node.op else nearest

    def _sort_nodes(self, nodes: Sequence[PlanNode], depth: int) -> list[_Group]:
        """Return `nodes`, which share a block at nesting `depth`, in program order with If branches aligned."""

        def get_body(node: PlanNode) -> Block | None:
            outermost_first = list(node.block.scope_chain)[::-1]
            return outermost_first[depth + 1] if depth + 1 < len(outermost_first) else None

        ordered: list[_Group] = []
        for owner, run in groupby(nodes, lambda node: (body := get_body(node)) and body.owner):
            if owner is None:
                ordered += ((node,) for node in run)
                continue
            first, *others = (self._sort_nodes(list(inner), depth + 1) for _, inner in groupby(run, get_body))
            if others:  # an If: align each op with the op that has the same weight in the other branch
                ordered += _align_sequences(first, others[0], [self._get_largest_weight, _get_op_type])
            else:
                ordered += first
        return ordered

    def _get_largest_weight(self, node: PlanNode) -> Hashable:
        weights = self.dataflow.sharded.weights
        large = (tensor for tensor in self.sources[node] if weights.get(tensor, 0) >= _MIN_WEIGHT_BYTES)
        return max(((weights[tensor], tensor.value.name) for tensor in large), default=None)

    def _position_remaining_nodes(self, nodes: Sequence[PlanNode]) -> None:
        """Give each of `nodes` the position of its last producer. A loop carry gets that of its first consumer."""
        positions = self.positions
        consumers: dict[PlanNode, list[PlanNode]] = defaultdict(list)
        for node, tensors in self.sources.items():
            for tensor in tensors:
                consumers[tensor.producer].append(node)

        def get_positions(others: Iterable[PlanNode]) -> list[int]:
            return [positions[other] for other in others if other in positions]

        def get_producer_positions(node: PlanNode) -> list[int]:
            return get_positions(tensor.producer for tensor in self.sources[node])

        for node in nodes:
            if node.kind is not NodeKind.LOOP_CARRY and (earlier := get_producer_positions(node)):
                positions[node] = max(earlier)
        for node in reversed(nodes):
            if node not in positions and (later := get_positions(consumers[node])):
                positions[node] = min(later)
        for node in nodes:
            positions.setdefault(node, max(get_producer_positions(node), default=0))


def _get_op_type(node: PlanNode) -> Hashable:
    return node.op and node.op.op_type


def _is_epilogue(node: PlanNode) -> bool:
    """Return True if `node` quantizes the result of an op, or casts or scales an integer product."""
    producers = [tensor.producer for tensor in node.operands.values()]
    match node.traits.primitive:
        case Primitive.CAST:
            return any(producer.traits.quantization_role is QuantizationRole.INTEGER_PRODUCT for producer in producers)
        case Primitive.MULTIPLY:
            return any(producer.traits.primitive is Primitive.CAST and _is_epilogue(producer) for producer in producers)
    return node.traits.quantization_role is QuantizationRole.QUANTIZE


def _align_sequences(
    left: Sequence[_Group], right: Sequence[_Group], keys: Sequence[Callable[[PlanNode], Hashable]]
) -> list[_Group]:
    """Merge `left` and `right` as a diff would. Nodes match by the first of `keys`, and the remainder by the next."""
    if not (left and right and keys):
        return [*left, *right]
    key, *fallback_keys = keys
    left_keys = {index: label for index, group in enumerate(left) if (label := key(group[0]))}
    right_keys = {index: label for index, group in enumerate(right) if (label := key(group[0]))}
    left_indices, right_indices = list(left_keys), list(right_keys)
    matcher = SequenceMatcher(None, list(left_keys.values()), list(right_keys.values()), autojunk=False)
    merged: list[_Group] = []
    left_start = right_start = 0
    for match in matcher.get_matching_blocks():
        for offset in range(match.size):
            left_index, right_index = left_indices[match.a + offset], right_indices[match.b + offset]
            merged += _align_sequences(left[left_start:left_index], right[right_start:right_index], fallback_keys)
            merged.append(left[left_index] + right[right_index])
            left_start, right_start = left_index + 1, right_index + 1
    return merged + _align_sequences(left[left_start:], right[right_start:], fallback_keys)
