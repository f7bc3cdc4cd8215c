"""The deadlock check: proves from the rank programs alone that all ranks agree on all communication.

Each rank's communication nodes are listed in order, each with the branches and loops that enclose it. Execution is then
simulated: a collective completes when all its members have reached it, and their nodes must match.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN, POINT_TO_POINT_OPS
from autoparallel.ir import Block
from autoparallel.ir.block import describe_node
from autoparallel.ir.schemas import communicates
from autoparallel.partitioner.checks.value_numbering import ValueNumbering, get_node_group
from autoparallel.partitioner.program import RankProgram

_PER_MEMBER_DIM = {"ReduceScatter": "axis", "Scatter": "axis", "Gather": "axis", "AllToAll": "split_axis"}
"""The attribute that names the dim in which the members' results may differ in size."""


@dataclass(frozen=True)
class _Event:
    """A communication node. `properties` has what must be equal on all members, keyed by the message for a mismatch."""

    node: ir.Node
    block: Block
    group: tuple[int, ...]
    properties: dict[str, Hashable]

    def __str__(self) -> str:
        return f"{describe_node(self.node)} in {self.block.path}"


def check_agreement(programs: Sequence[RankProgram]) -> None:
    """Raise AutoParallelError if the ranks could deadlock or mismatch. `programs` are those of all ranks, in order."""
    startup_nodes = ([node for node in program.startup_block if node.op_type == "CreateGroup"] for program in programs)
    created_groups = [list(map(get_node_group, nodes)) for nodes in startup_nodes]
    for rank, groups in enumerate(created_groups):
        if groups != created_groups[0]:
            raise _make_error(f"ranks 0 and {rank} don't create the same groups in the same order")
    numbering = ValueNumbering(programs)
    queues: list[deque[_Event]] = []
    for program in programs:
        blocks = program.startup_block, program.main_block
        queues.append(deque(event for block in blocks for event in _iter_events(block, numbering, ())))
    known_groups = set(created_groups[0])
    for rank, events in enumerate(queues):
        for event in events:
            if rank not in event.group:
                raise _make_error(f"rank {rank} is not in the group {list(event.group)} of {event}")
            if event.group not in known_groups and event.node.op_type not in POINT_TO_POINT_OPS:
                raise _make_error(f"no rank creates the group {list(event.group)} of {event}")
    _simulate(queues)


def _simulate(queues: list[deque[_Event]]) -> None:
    in_flight: dict[tuple[int, ...], deque[_Event]] = defaultdict(deque)  # sent, and not yet received
    has_progressed = True
    while has_progressed:
        has_progressed = False
        for rank, queue in enumerate(queues):
            while queue and _advance(rank, queues, in_flight):
                has_progressed = True
    for rank, queue in enumerate(queues):
        if queue:
            group = queue[0].group
            others = (member for member in group if member != rank)
            absent = next((member for member in others if not _is_waiting_at_collective(queues, member, group)), None)
            blocker = "its sender" if absent is None else f"rank {absent}"
            raise _make_error(f"rank {rank} would wait forever at {queue[0]}: {blocker} never reaches it")
    for (sender, receiver), sent in in_flight.items():
        if sent:
            raise _make_error(f"rank {receiver} never receives rank {sender}'s {sent[0]}")


def _is_waiting_at_collective(queues: list[deque[_Event]], rank: int, group: tuple[int, ...]) -> bool:
    """Return True if the next event of `rank` is a collective of `group`, as opposed to a Send or a Recv."""
    event = queues[rank][0] if rank < len(queues) and queues[rank] else None
    return event is not None and event.group == group and event.node.op_type not in POINT_TO_POINT_OPS


def _advance(rank: int, queues: list[deque[_Event]], in_flight: dict[tuple[int, ...], deque[_Event]]) -> bool:
    """Execute the next event of `rank` and return True, or return False if it is blocked."""
    event = queues[rank][0]
    if event.node.op_type == "Send":
        in_flight[event.group].append(queues[rank].popleft())
    elif event.node.op_type == "Recv":
        if not in_flight[event.group]:
            return False
        _check_events_match(rank, queues[rank].popleft(), event.group[0], in_flight[event.group].popleft())
    else:
        if not all(_is_waiting_at_collective(queues, member, event.group) for member in event.group):
            return False
        for member in event.group:
            _check_events_match(rank, event, member, queues[member].popleft())
    return True


def _check_events_match(rank: int, event: _Event, other_rank: int, other: _Event) -> None:
    for message, expected in event.properties.items():
        if other.properties[message] != expected:
            raise _make_error(f"rank {rank}'s {event} is matched with rank {other_rank}'s {other}, but {message}")


def _make_error(reason: str) -> AutoParallelError:
    return AutoParallelError(f"the ranks disagree: {reason}.\nA pass or a dist op must treat all members alike.")


type _EnclosingBody = tuple[Hashable, Counter[Hashable]]
"""A branch or a loop body that encloses an event: a key for how often it runs, and its event count per channel."""


def _iter_events(block: Block, numbering: ValueNumbering, enclosing: tuple[_EnclosingBody, ...]) -> Iterator[_Event]:
    for node in filter(communicates, block):
        if node.domain != DOMAIN:
            for body in block.get_bodies(node).values():
                control_key = numbering.get_control_key(node, body.name)
                yield from _iter_events(body, numbering, (*enclosing, (control_key, Counter())))
            continue
        group = get_node_group(node)
        kind = "Send" if node.op_type == "Recv" else node.op_type  # so that the two ends of a message compare equal
        channel = group, node.op_type in POINT_TO_POINT_OPS
        attributes = {name: attr.value for name, attr in node.attributes.items() if name != "group"}
        attributes.setdefault("sync_op", 1)
        tensors = node.inputs[:1] if node.op_type == "Send" else node.outputs
        if any(value is None or value.dtype is None for value in tensors):
            raise _make_error(f"{describe_node(node)} in {block.path} has a tensor of no declared type")
        properties: dict[str, Hashable] = {
            "they are different collectives": (kind, tuple(sorted(attributes.items()))),
            "their types differ": tuple(value.dtype for value in tensors if value),
            "their shapes differ": tuple(_get_shape_key(node, value, numbering) for value in tensors if value),
            "they are in different branches or loops": tuple(counts[channel] for _, counts in enclosing),
            "the conditions around them may differ": tuple(control for control, _ in enclosing),
        }
        for _, counts in enclosing:
            counts[channel] += 1
        yield _Event(node, block, group, properties)


def _get_shape_key(node: ir.Node, value: ir.Value, numbering: ValueNumbering) -> Hashable:
    """Return what must be equal on all members: the shape without any per-member dim, and the constant size lists."""
    attribute = _PER_MEMBER_DIM.get(node.op_type)
    skipped_axis = node.attributes.get_int(attribute) if attribute else None
    dims = tuple(str(size) for axis, size in enumerate(value.shape or ()) if axis != skipped_axis)
    size_lists = () if node.op_type == "AllReduce" else node.inputs[1:]
    return dims, tuple(numbering.get_number(sizes) for sizes in size_lists if sizes and sizes.const_value is not None)
