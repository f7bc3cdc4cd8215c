"""The structure of a program that has been converted to a training step."""

from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.formats.communication import SECTION
from autoparallel.formats.training import Phase
from autoparallel.sharding import Size

ANCHOR = "autoparallel.anchor"
"""The metadata key that links a node after the forward pass to a forward node, by the name of that node's output."""


def get_anchor(node: ir.Node) -> str:
    """Return the name of an output of the forward node that `node` belongs to. A forward node is its own anchor."""
    return node.metadata_props.get(ANCHOR) or next((value.name for value in node.outputs if value.name), "")


def get_phase(node: ir.Node) -> Phase:
    return Phase(node.metadata_props.get(SECTION, Phase.FORWARD))


@dataclass
class TrainableParameter:
    """A trained weight, with the nodes whose layouts follow the weight's. A "copy" below is an Identity node.

    A batch norm's running mean and variance are also the `states` of one parameter. Its `gradient_terms` are the sums
    over the batch, each has its own copy in `gradient_sums`, and `norm_nodes` is empty.

    Attributes:
        states: The weight and then its optimizer moments, each mapped to its next value.
        gradient_terms: Copies whose outputs sum to the gradient. Each is placed where its term is complete.
        gradient_sums: The additions of those terms, followed by a copy of the gradient.
        norm_nodes: The nodes that compute the gradient's sum of squares.
        update_nodes: The nodes that compute the next values from the gradient.
        weight_copies: One copy of the weight per consumer. ZeRO-3 gathers the weight at each.
    """

    weight: ir.Value
    states: dict[ir.Value, ir.Value]
    gradient_terms: list[ir.Node]
    gradient_sums: list[ir.Node]
    norm_nodes: list[ir.Node]
    update_nodes: list[ir.Node]
    weight_copies: list[ir.Node]


@dataclass
class TrainingStepInfo:
    """The parts of a training step, and the options that the planner must respect.

    Attributes:
        loss: The Identity node that copies the loss, like a parameter's `gradient_terms`.
        norm_nodes: The additions of the parameters' sums of squares, followed by a copy of the total.
        batch_size: The batch size of the forward pass.
        micro_batches: The number of micro-batches, or None to derive it from the mesh and each step's size.
        may_add_micro_batches: Whether the trainer may use more micro-batches to stay within the memory limit.
        zero_stages: The ZeRO stages to try. The planner uses the first that fits in memory.
        may_recompute: Whether recomputation can still be tried, so that a plan that does not fit is not yet an error.
    """

    parameters: list[TrainableParameter]
    loss: ir.Node
    norm_nodes: list[ir.Node]
    batch_size: Size | None = None
    micro_batches: int | None = None
    may_add_micro_batches: bool = False
    zero_stages: tuple[int, ...] = (0,)
    may_recompute: bool = False

    @property
    def accumulated_nodes(self) -> list[ir.Node]:
        """The nodes whose outputs are summed over the micro-batches: the loss and all gradient terms."""
        return [self.loss, *(node for parameter in self.parameters for node in parameter.gradient_terms)]

    @property
    def next_values(self) -> dict[ir.Value, ir.Value]:
        return {old: new for parameter in self.parameters for old, new in parameter.states.items()}
