"""Binds each node of the domain ai.autoparallel to its process group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.communication import validate_reduction
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.traversal import describe_node, get_attributes
from autoparallel.runtime.collectives.group import ProcessGroup

TOKEN_OPS = ("CreateGroup", "Send")  # their result is a dummy scalar

# Waits for a node that has been started, and returns its results.
type WaitFunction = Callable[[], Sequence[Value]]


@dataclass(frozen=True)
class GroupRegistry:
    """The process groups that a rank's startup program has created."""

    world: ProcessGroup
    groups: dict[tuple[int, ...], ProcessGroup | None]

    def bind(self, node: NodeProto) -> Callable[..., WaitFunction]:
        """Return a function that starts `node` on its input values, and returns a function that waits for it."""
        attributes = get_attributes(node)
        ranks, root = tuple(attributes["group"]), attributes.get("root", 0)
        sync = bool(attributes.get("sync_op", 1))
        match node.op_type:
            case "CreateGroup":
                # Created at bind time, because later nodes look up their groups when they are bound.
                self.groups[ranks] = self.world.new_group(ranks)
                return lambda: _make_token
            case "Send":
                return lambda x: self._send(x, ranks[1])
            case "Recv":
                return lambda: _wrap(self.world.receive(ranks[0], sync_op=sync).wait)
        group, axis = self._get_group(ranks), attributes.get("axis", 0)
        op = validate_reduction(attributes.get("op", b"sum").decode())
        match node.op_type:
            case "AllReduce" if len(node.input) > 1:
                return lambda *xs: group.all_reduce(list(xs), op, sync_op=sync).wait
            case "AllReduce":
                return lambda x: _wrap(group.all_reduce(x, op, sync_op=sync).wait)
            case "AllGather":
                return lambda x, sizes: _wrap(group.all_gather(x, axis, sizes.tolist(), sync_op=sync).wait)
            case "ReduceScatter":
                return lambda x, sizes: _wrap(group.reduce_scatter(x, op, axis, sizes.tolist(), sync_op=sync).wait)
            case "AllToAll":
                split_axis, concat_axis = attributes["split_axis"], attributes["concat_axis"]
                return lambda x, split, concat: _wrap(
                    group.all_to_all(x, split_axis, split.tolist(), concat_axis, concat.tolist(), sync_op=sync).wait
                )
            case "Broadcast":
                return lambda x=None: _wrap(group.broadcast(x, root, sync_op=sync).wait)
            case "Scatter":
                return lambda x, sizes: _wrap(group.scatter(x, root, axis, sizes.tolist(), sync_op=sync).wait)
            case "Gather" if group.rank == root:
                return lambda x, sizes: _wrap(group.gather(x, root, axis, sizes.tolist(), sync_op=sync).wait)
            case "Gather":
                return lambda x, sizes: _gather_on_non_root(group, x, root, axis, sizes.tolist())
        raise InputError(f"this runtime has no op for {describe_node(node)}; partition the model again")

    def _get_group(self, ranks: tuple[int, ...]) -> ProcessGroup:
        if (group := self.groups.get(ranks)) is None:
            raise AutoParallelError(f"the startup block creates no group {list(ranks)} with this rank in it")
        return group

    def _send(self, x: Value, destination: int) -> WaitFunction:
        self.world.send(x, destination)
        return _make_token


def _wrap(wait: Callable[[], Value]) -> WaitFunction:
    return lambda: (wait(),)


def _make_token() -> list[Value]:
    return [np.zeros((), np.int64)]


def _gather_on_non_root(group: ProcessGroup, x: Value, root: int, axis: int, sizes: list[int]) -> WaitFunction:
    group.gather(x, root, axis, sizes)
    return lambda: [x.take([], axis)]
