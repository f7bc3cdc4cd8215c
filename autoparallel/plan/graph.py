"""`PlanGraph`: all blocks of a program, flattened into one graph for planning.

The body of an If, Loop or Scan is inlined, and forwarding nodes connect it to the enclosing block. Each node records
how often it runs. Ops whose results no rank needs are omitted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.training import Phase
from autoparallel.ir import Block
from autoparallel.ir.training_step import get_phase
from autoparallel.plan.frozen_dict import FrozenDict
from autoparallel.plan.roles import ValueRole
from autoparallel.rules import Signature
from autoparallel.rules.traits import Traits, get_traits
from autoparallel.sharding import Annotation, Size


class NodeKind(Enum):
    INPUT = auto()
    INITIALIZER = auto()
    OP = auto()
    OUTPUT = auto()
    ANNOTATION = auto()  # consumes a computed value in any layout, and produces it in the annotated layout
    # The remaining kinds forward values, for control flow or for a barrier.
    BRANCH_RESULT = auto()  # from both branches' outputs to a result of the If
    LOOP_CARRY = auto()  # a loop-carried value; `Carry` has the positions of its tensors
    LOOP_COUNTER = auto()  # the iteration number or the condition, as inputs of a Loop's body
    SCAN_SLICE = auto()  # from a scanned input to one iteration's slice
    STACK = auto()  # from one iteration's result to the stacked results of all iterations
    PAIR = auto()  # from an input to its output, of an op with a pairwise rule
    CONTROL = auto()  # reads a condition or a trip count, which must be replicated; it has no result
    CAPTURE = auto()  # like CONTROL, for a value that the body of an unknown op captures

    @cached_property
    def is_forwarding(self) -> bool:
        return self not in (NodeKind.INPUT, NodeKind.INITIALIZER, NodeKind.OP, NodeKind.OUTPUT, NodeKind.ANNOTATION)


class Carry:
    """The positions of a loop-carried value's four tensors."""

    INITIAL = 0  # operand: the loop's input
    NEXT = 1  # operand: the body's output
    CURRENT = 2  # result: the body's input
    FINAL = 3  # result: the loop's output


class Slot(NamedTuple):
    """Where the program reads a value: an input of a node, or an output of a graph."""

    owner: ir.Node | ir.Graph
    position: int


class Endpoint(NamedTuple):
    """An operand or a result of a node. Positions count the operands first, and then the results."""

    node: PlanNode
    position: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """An edge of the graph. A computed value with an annotation has two: one before it, and one after."""

    value: ir.Value
    defining_graph: ir.Graph  # the graph of the block that defines the value
    source: Endpoint
    itemsize: float
    from_weights: bool  # it is a weight, or is computed from weights alone
    is_constant: bool  # it depends only on initializers, so ONNX Runtime computes it once, at load
    routed_dim: int | None  # the dim of the routed rows (see `routing`), which is never resharded
    consumers: FrozenDict[Endpoint, float]  # for each consumer, how often per step a reshard for it would run

    @property
    def producer(self) -> PlanNode:
        return self.source.node

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self.source, *self.consumers]


@dataclass(frozen=True, eq=False)
class PlanNode:
    kind: NodeKind
    signature: Signature  # the dims that an annotation fixes are marked REPLICATED, so that no search splits them
    open_signature: Signature  # `signature` without those marks
    annotation: Annotation | None
    block: Block
    repeats: float  # how often it runs per step
    op: ir.Node | None  # the source op, if the kind is OP
    owner: ir.Node | None  # the If, Loop or Scan that reads a value through it
    role: ValueRole | None  # of an input, an initializer or an output
    is_resident: bool  # it is an input or an output that stays on the ranks between steps
    tensors: FrozenDict[int, Tensor] = field(default_factory=FrozenDict)  # by position
    slots: FrozenDict[int, tuple[Slot, Block]] = field(default_factory=FrozenDict)  # where each operand is read

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached `traits`, which may contain lambdas and so cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "traits"}

    @cached_property
    def operands(self) -> Mapping[int, Tensor]:
        count = len(self.signature.inputs)
        return FrozenDict({position: tensor for position, tensor in self.tensors.items() if position < count})

    @cached_property
    def results(self) -> Mapping[int, Tensor]:
        count = len(self.signature.inputs)
        return FrozenDict({position: tensor for position, tensor in self.tensors.items() if position >= count})

    @cached_property
    def traits(self) -> Traits:
        return get_traits(self.op)

    @property
    def is_weight(self) -> bool:
        return self.role is ValueRole.WEIGHT

    @property
    def is_model_weight(self) -> bool:
        """True for a weight that is not optimizer state.

        Only the update reads optimizer state, and its layout follows that of its weight.
        """
        if not (self.is_weight and self.is_resident):
            return self.is_weight
        return any(node.phase is not Phase.UPDATE for node, _ in self.tensors[0].consumers)

    @cached_property
    def phase(self) -> Phase:
        """The training phase. Every node of an inference program is in `Phase.FORWARD`."""
        return get_phase(op) if (op := self.op or self.owner) else Phase.FORWARD

    @property
    def is_view(self) -> bool:
        return self.kind is NodeKind.ANNOTATION or self.traits.view

    @property
    def is_product(self) -> bool:
        """Whether its rule counts FLOPs, as those of matrix products, convolutions and attention do."""
        return bool(self.signature.flops)

    @property
    def is_folded(self) -> bool:
        """Whether ONNX Runtime constant-folds it, so that it runs only at load."""
        return bool(self.results) and all(tensor.is_constant for tensor in self.results.values())

    @property
    def neighbors(self) -> Iterator[PlanNode]:
        for tensor in self.tensors.values():
            yield from (endpoint.node for endpoint in tensor.endpoints if endpoint.node is not self)

    def get_operand_block(self, position: int) -> Block:
        """Return the block in which the operand at `position` is read. A branch's output is read inside the branch."""
        return self.slots[position][1] if position in self.slots else self.block


@dataclass(frozen=True, eq=False)
class PlanGraph:
    nodes: tuple[PlanNode, ...]  # in program order
    tensors: tuple[Tensor, ...]
    live_ops: frozenset[ir.Node]  # the program's nodes that ranks run, control flow included
    repeats: Mapping[ir.Graph, float]  # how often each block runs in a step
    routed_sizes: frozenset[Size]  # the sizes of the tensors' routed dims
    states: tuple[tuple[PlanNode, PlanNode], ...]  # the (input, output) pair of each resident state
    loss_and_gradient_ops: frozenset[ir.Node]  # the copy ops that produce a training step's loss and gradient terms

    @cached_property
    def reads(self) -> Mapping[Slot, Endpoint]:
        """The operand that corresponds to each slot of the program."""
        slots = ((slot, node, position) for node in self.nodes for position, (slot, _) in node.slots.items())
        return FrozenDict({slot: Endpoint(node, position) for slot, node, position in slots})

    @cached_property
    def produced(self) -> Mapping[ir.Value, Tensor]:
        """For each value, the tensor that its producer outputs, before any annotation."""
        tensors = (tensor for tensor in self.tensors if tensor.producer.kind is not NodeKind.ANNOTATION)
        return FrozenDict({tensor.value: tensor for tensor in tensors})

    @cached_property
    def visible(self) -> Mapping[ir.Value, Tensor]:
        """For each value, the tensor that its consumers read: the one after its annotation, if it has one."""
        return FrozenDict({tensor.value: tensor for tensor in self.tensors})
