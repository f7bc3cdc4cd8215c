"""The communication ops of the domain `ai.autoparallel`.

Every op except the barrier has the attribute `group`: its member ranks, in shard order. With `sync_op=0` the node
only starts the operation, and the first consumer of its result, by convention an `AsyncNetBarrier`, waits for it.
"""

from autoparallel.errors import InputError
from autoparallel.sharding import REDUCTIONS

DOMAIN = "ai.autoparallel"
VERSION = 1
BARRIER = "AsyncNetBarrier"
SECTION = "autoparallel.section"
"""The node metadata key that names the node's section: a range of the main graph that a rank can run separately.
In a rank program, each section begins with a barrier whose attribute `section` is that name."""

OPS = {  # inputs, further attributes, meaning
    "CreateGroup": ("", "", "Creates a communication group. All ranks create all groups, in the same order."),
    "AllReduce": ("x", "op", "Combines the members' tensors by sum, max, min or prod: one or more, in one message."),
    "AllGather": ("x sizes", "axis", "Concatenates the members' tensors, whose extents along axis are sizes."),
    "ReduceScatter": ("x sizes", "op axis", "AllReduce, of whose result member i gets the i-th piece along axis."),
    "AllToAll": (
        "x split_sizes concat_sizes",
        "split_axis concat_axis",
        "Sends piece i along split_axis to member i, and concatenates what arrives along concat_axis.",
    ),
    "Broadcast": ("x", "root", "Gives all members the tensor of the rank root."),
    "Gather": ("x sizes", "axis root", "AllGather to the rank root only. Other ranks' results are empty along axis."),
    "Scatter": ("x sizes", "axis root", "Gives member i the i-th piece of the rank root's x. Any other x is ignored."),
    "Send": ("x", "", "Sends a tensor from the group's first rank to its second, without waiting."),
    "Recv": ("", "", "Receives the tensor of the matching Send."),
}
TRANSFER_OPS = tuple(op_type for op_type in OPS if op_type != "CreateGroup")
"""The ops that transfer a tensor between ranks. The barrier only orders the nodes of one rank."""
POINT_TO_POINT_OPS = ("Send", "Recv")
"""The point-to-point ops. Their `group` needs no `CreateGroup`."""


def validate_reduction(op: str) -> str:
    """Return `op`, or raise InputError if it does not name a reduction."""
    if op not in REDUCTIONS:
        raise InputError(f"There is no reduction {op!r}. Choose from: {', '.join(REDUCTIONS)}.")
    return op
