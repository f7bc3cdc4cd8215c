"""Rewrites a rank's program for the op library, whose ops `native/binding.h` describes.

ONNX Runtime orders nodes only by data dependencies, and not identically on every rank. So each communication node
passes a token to the next, also through the bodies of If, Loop and Scan.
"""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from autoparallel.formats.communication import DOMAIN, validate_reduction
from autoparallel.native.support import NATIVE_TYPES, NcclPolicy, get_wire_type
from autoparallel.onnx_graph import traversal
from autoparallel.onnx_graph.ort_workarounds import apply_subgraph_workarounds
from autoparallel.onnx_graph.value_types import get_element_types, get_payload_type
from autoparallel.sharding import REDUCTIONS

HOST_DOMAIN, DEVICE_DOMAIN = f"{DOMAIN}.mpi", f"{DOMAIN}.nccl"
LAST_TOKEN = f"{DOMAIN}/token"
_EMPTY = f"{DOMAIN}/nothing"  # an empty int64 vector: the first token, and any unused sizes input
_DEVICE_ANCHOR = f"{DOMAIN}/ballast"  # an unread input that is large enough to keep an op on the device
_SMALL_ELEMENTS = 100  # ONNX Runtime moves a node to the CPU if it reads only sizes and initializers this small
_SPLIT_OPS, _CONCAT_OPS = ("ReduceScatter", "Scatter"), ("AllGather", "Gather")


def lower_main(main: ModelProto, nccl: NcclPolicy | None) -> ModelProto:
    """Lower `main` for a worker that has joined the job and flushes its own sends. Add the output `LAST_TOKEN`."""
    program = _ProgramState(main, nccl)
    program.chain.lower(_take_nodes(program.model.graph))
    return program.finish(returns_token=True)


def build_join_program(startup: ModelProto, rank: int, size: int) -> ModelProto:
    """Return a model that all ranks run once, to create the groups of `startup`."""
    empty = ModelProto(ir_version=7, opset_import=[helper.make_opsetid("", 13)], graph=GraphProto(name="join"))
    program = _ProgramState(empty, None)
    _emit_join(program.chain, startup, rank, size)
    return program.finish(returns_token=True)


def lower_standalone(
    main: ModelProto, startup: ModelProto, rank: int, size: int, nccl: NcclPolicy | None
) -> ModelProto:
    """Lower `main` for any ONNX Runtime host. The first run creates the groups, and each run flushes its sends."""
    program = _ProgramState(main, nccl)
    if needs_mpi := size > 1 or any(map(traversal.has_communication, main.graph.node)):
        _emit_join(program.chain, startup, rank, size)
    program.chain.lower(_take_nodes(program.model.graph))
    if needs_mpi:
        program.chain.append_op("Flush")
    return program.finish(returns_token=not main.graph.output)


def _emit_join(chain: _TokenChain, startup: ModelProto, rank: int, size: int) -> None:
    groups = [traversal.get_attributes(node)["group"] for node in startup.graph.node if node.op_type == "CreateGroup"]
    encoded_groups = [number for group in groups for number in (len(group), *group)]
    chain.append_op("Join", rank=rank, size=size, groups=encoded_groups or None)


class _ProgramState:
    """The state that all blocks of one program share during lowering."""

    def __init__(self, main: ModelProto, nccl: NcclPolicy | None) -> None:
        self.model = ModelProto()
        self.model.CopyFrom(main)
        self.nccl = nccl
        self.element_types = get_element_types(main.graph)
        self.constants = {tensor.name for tensor in traversal.walk_initializers(main.graph)}
        self.consumed_names = {name for node in traversal.walk_nodes(main.graph) for name in node.input}
        self.consumed_names |= {value.name for block in traversal.walk_graphs(main.graph) for value in block.output}
        self.indices = count()
        self.chain = _TokenChain(self, _EMPTY)
        self.model.graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), _EMPTY))
        if nccl:
            anchor = numpy_helper.from_array(np.zeros(_SMALL_ELEMENTS + 1, np.int64), _DEVICE_ANCHOR)
            self.model.graph.initializer.append(anchor)

    def create_name(self, hint: str) -> str:
        return f"{DOMAIN}/{hint}{next(self.indices)}"

    def finish(self, returns_token: bool) -> ModelProto:
        model, graph = self.model, self.model.graph
        graph.node.extend(self.chain.nodes)
        if returns_token:
            graph.node.append(helper.make_node("Identity", [self.chain.token], [LAST_TOKEN]))
            graph.output.append(_make_token_info(LAST_TOKEN))
        apply_subgraph_workarounds(graph)
        opsets = [(opset.domain, opset.version) for opset in model.opset_import if opset.domain != DOMAIN]
        opsets += [(HOST_DOMAIN, 1), *([(DEVICE_DOMAIN, 1)] if self.nccl else [])]
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*opset) for opset in opsets)
        model.ir_version = max(model.ir_version, 4)  # below it, every initializer must be an input too
        return model


class _TokenChain:
    """The lowered nodes of one block, and the token that the latest of them produced."""

    def __init__(self, program: _ProgramState, token: str) -> None:
        self.nodes: list[NodeProto] = []
        self.token = token
        self._program = program
        self._in_flight: list[tuple[NodeProto, int, list[str]]] = []  # asynchronous node, ticket, tensors
        self._after_last_start: set[str] = set()  # the values that depend on the last asynchronous start

    def lower(self, nodes: Sequence[NodeProto]) -> None:
        for node in nodes:
            self._emit_waits(traversal.get_consumed_names(node))
            if traversal.is_barrier(node):
                self._lower_barrier(node)
            elif node.domain == DOMAIN:
                self._lower_communication(node)
            elif traversal.has_communication(node):
                self._lower_control_flow(node)
            else:
                self._lower_computation(node)
        self._emit_waits([name for node, _, _ in self._in_flight for name in node.output])

    def append_op(
        self,
        op_type: str,
        tensors: Sequence[str] = (),
        results: Sequence[str] = (),
        sizes: Sequence[str] = (_EMPTY, _EMPTY),
        on_device: bool = False,
        name: str | None = None,
        **attributes: Any,
    ) -> None:
        """Append an op of the library, which consumes the current token and produces the next."""
        create_name = self._program.create_name
        token, scratch = create_name("token"), [create_name("scratch"), create_name("scratch")] if on_device else []
        inputs = [self.token, *sizes, _DEVICE_ANCHOR if on_device else _EMPTY, *tensors]
        outputs = [token, *scratch, *results]
        domain = DEVICE_DOMAIN if on_device else HOST_DOMAIN
        name = name or create_name(op_type)
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        self.token = token

    def _emit(self, op_type: str, *inputs: str, result: str | None = None, **attributes: Any) -> str:
        result = result or self._program.create_name(op_type)
        self.nodes.append(helper.make_node(op_type, inputs, [result], **attributes))
        return result

    def _lower_communication(self, node: NodeProto) -> None:
        traversal.check_arity(node)
        element_type = get_payload_type(node, self._program.element_types)
        on_device = self._program.nccl is not None and self._program.nccl.is_supported(node, element_type)
        sizes, attributes = _get_sizes_and_attributes(node)
        tensors = self._emit_operands(node, element_type, get_wire_type(node, element_type, on_device))
        label = traversal.describe_node(node)
        if node.op_type == "Send":
            self.append_op("Send", tensors, [], sizes, on_device, label, **attributes)
            if node.output[0] in self._program.consumed_names:
                self._emit("Constant", result=node.output[0], value=numpy_helper.from_array(np.zeros((), np.int64)))
        elif traversal.is_asynchronous(node) and not on_device:  # on a device, the single stream serializes all ops
            ticket = next(self._program.indices)
            self.append_op(node.op_type, tensors, [], sizes, name=f"start {label}", ticket=ticket, **attributes)
            self._in_flight.append((node, ticket, tensors))
            self._after_last_start = set()
        else:
            self._emit_results(node, node.op_type, tensors, on_device, sizes=sizes, name=label, **attributes)

    def _emit_operands(self, node: NodeProto, element_type: int, wire_type: int) -> list[str]:
        """Return the inputs of `node` cast to `wire_type`. If it has none, return an empty tensor of that type."""
        tensors = list(node.input if node.op_type == "AllReduce" else node.input[:1])
        if not any(tensors):
            return [self._emit("Constant", value=helper.make_tensor("", wire_type, [0], []))]
        return tensors if wire_type == element_type else [self._emit("Cast", name, to=wire_type) for name in tensors]

    def _emit_results(self, node: NodeProto, op_type: str, tensors: list[str], on_device: bool, **options: Any) -> None:
        element_type = get_payload_type(node, self._program.element_types)
        is_cast = get_wire_type(node, element_type, on_device) != element_type
        results = [name if name and not is_cast else self._program.create_name("result") for name in node.output]
        self.append_op(op_type, tensors, results, on_device=on_device, **options)
        saturate = 0 if element_type == TensorProto.FLOAT8E5M2 else None  # saturation would make infinity finite
        for received, name in zip(results, node.output) if is_cast else ():
            self._emit("Cast", received, result=name, to=element_type, saturate=saturate)

    def _emit_waits(self, names: Sequence[str]) -> None:
        for entry in [entry for entry in self._in_flight if not set(entry[0].output).isdisjoint(names)]:
            self._in_flight.remove(entry)
            node, ticket, tensors = entry
            label = f"wait {traversal.describe_node(node)}"
            self._emit_results(node, "Wait", tensors, on_device=False, name=label, ticket=ticket)

    def _order_after_token(self, name: str, result: str | None = None) -> str:
        """Return an alias of the tensor `name` that depends on the current token. It is neither copied nor moved."""
        shape = self._program.create_name("shape")
        self.append_op("Order", [self._emit("Shape", name)], [shape])
        return self._emit("Reshape", name, shape, result=result)

    def _order_token_after(self, names: Sequence[str]) -> None:
        """Make the token depend on `names`. `_order_after_token` hides static shapes, which would be folded."""
        for name in names:
            shape = self._emit("Shape", self._order_after_token(name))
            self.append_op("Order", [shape], [self._program.create_name("shape")])

    def _can_reshape(self, name: str) -> bool:
        return self._program.element_types.get(name, TensorProto.FLOAT) in NATIVE_TYPES

    def _lower_barrier(self, node: NodeProto) -> None:
        traversal.check_arity(node)
        self._order_token_after([name for name in node.input if self._can_reshape(name)])
        for name, result in zip(node.input, node.output):
            if self._can_reshape(name):
                self._order_after_token(name, result)
            else:
                self._emit("Identity", name, result=result)

    def _lower_computation(self, node: NodeProto) -> None:
        """Append `node`. Between a start and its wait it overlaps the transfer, so it must not run before the start."""
        program = self._program
        if all(name in program.constants for name in traversal.get_consumed_names(node)):
            program.constants.update(node.output)
        elif self._in_flight:
            if self._after_last_start.isdisjoint(traversal.get_consumed_names(node)):
                self._delay_node(node)
            self._after_last_start.update(node.output)
        self.nodes.append(node)

    def _delay_node(self, node: NodeProto) -> None:
        for index, name in enumerate(node.input):
            if name not in self._program.constants and self._program.element_types.get(name) in NATIVE_TYPES:
                node.input[index] = self._order_after_token(name)
                return

    def _lower_control_flow(self, node: NodeProto) -> None:
        """Pass the token as the first carried value of a loop, or as the first output of a branch."""
        is_loop = node.op_type == "Loop"
        first_input, first_output = (2, 1) if is_loop else (0, 0)
        if node.op_type != "If":
            node.input.extend([""] * (first_input - len(node.input)))
            node.input.insert(first_input, self.token)
        for body in traversal.get_subgraphs(node):
            body_chain = _TokenChain(self._program, self.token)
            if node.op_type != "If":
                body_chain.token = self._program.create_name("token")
                body.input.insert(first_input, _make_token_info(body_chain.token))
            body_chain.lower(_take_nodes(body))
            body.node.extend(body_chain.nodes)
            body.output.insert(first_output, _make_token_info(body_chain.token))
        self.token = self._program.create_name("token")
        node.output.insert(0, self.token)
        self.nodes.append(node)
        self._after_last_start.update(node.output)


def _get_sizes_and_attributes(node: NodeProto) -> tuple[list[str], dict[str, Any]]:
    """Convert `axis` and `sizes` of `node` to the library's split and concat forms."""
    stored = traversal.get_attributes(node)
    attributes = {name: stored[name] for name in stored if name in ("group", "root", "split_axis", "concat_axis")}
    if "op" in stored:
        attributes["reduction"] = REDUCTIONS.index(validate_reduction(stored["op"].decode()))
    if node.op_type in _SPLIT_OPS:
        return [node.input[1], _EMPTY], attributes | {"split_axis": stored.get("axis", 0)}
    if node.op_type in _CONCAT_OPS:
        return [_EMPTY, node.input[1]], attributes | {"concat_axis": stored.get("axis", 0)}
    return list(node.input[1:]) if node.op_type == "AllToAll" else [_EMPTY, _EMPTY], attributes


def _take_nodes(graph: GraphProto) -> list[NodeProto]:
    nodes = list(graph.node)
    del graph.node[:]
    return nodes


def _make_token_info(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, [0])
