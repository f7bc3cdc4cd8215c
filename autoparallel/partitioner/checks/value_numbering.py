"""Value numbering across ranks: two values get the same number only if they are provably bit-identical."""

from collections.abc import Hashable, Iterable

import onnx_ir as ir

from autoparallel.formats.communication import BARRIER, DOMAIN
from autoparallel.ir.block import get_subgraphs, is_control_flow
from autoparallel.ir.control_flow import LoopSignature, iter_body_input_sources, iter_output_sources
from autoparallel.ir.op import MAX_TRACKED_ELEMENTS, get_attribute_items
from autoparallel.partitioner.meta import LAYOUT
from autoparallel.partitioner.program import RankProgram
from autoparallel.rules.traits import get_traits


class ValueNumbering:
    """Numbers values by the complete computation that produces them. A received value has the sent value's number."""

    def __init__(self, programs: Iterable[RankProgram]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._owners: dict[ir.Graph, ir.Node | None] = {}
        self._computed_at_startup: set[ir.Value] = set()
        self._ordinals: dict[ir.Node, int] = {}  # the 1-based index among the rank's nodes of that type and group
        self._sent: dict[Hashable, ir.Value | None] = {}  # by group and ordinal
        for program in programs:
            self._add_program(program)

    def _add_program(self, program: RankProgram) -> None:
        blocks = list(program.main_block.walk())
        self._owners |= {block.graph: block.owner for block in blocks}
        names = {value.name for value in program.startup_block.outputs}
        self._computed_at_startup.update(value for value in program.main_block.inputs if value.name in names)
        counts: dict[Hashable, int] = {}
        for node in (node for node in program.main.graph.all_nodes() if node.domain == DOMAIN):
            key = node.op_type, get_node_group(node)
            self._ordinals[node] = counts[key] = counts.get(key, 0) + 1
            if node.op_type == "Send":
                self._sent[get_node_group(node), counts[key]] = node.inputs[0]

    def get_control_key(self, node: ir.Node, body: str) -> Hashable:
        """Return a key for what decides whether, or how often, the body of `node` that is named `body` runs."""
        if node.op_type == "If":
            return body, self.get_number(node.inputs[0])
        if node.op_type == "Loop":
            return tuple(map(self.get_number, (*node.inputs[:2], get_subgraphs(node)[body].outputs[0])))
        scanned = node.inputs[len(node.inputs) - node.attributes.get_int("num_scan_inputs", 1)]
        if scanned is None or scanned.shape is None:
            return self.get_number(scanned)
        return str(scanned.shape[node.attributes.get_ints("scan_input_axes", [0])[0]])

    def get_number(self, value: ir.Value | None) -> int:
        """Return the number of `value`. Ancestors are referenced by breadth-first index, so cycles are safe."""
        value = self._skip_copies(value)
        indices = {value: 0}
        pending, entries = [value], []
        for ancestor in pending:
            label, sources = self._describe(ancestor)
            sources = list(map(self._skip_copies, sources))
            for source in sources:
                if source not in indices:
                    indices[source] = len(indices)
                    pending.append(source)
            entries.append((label, *(indices[source] for source in sources)))
        return self._numbers.setdefault(tuple(entries), len(self._numbers))

    def _skip_copies(self, value: ir.Value | None) -> ir.Value | None:
        """Follow Recv and Identity nodes back from `value`. `check_agreement` matches the n-th Recv and Send."""
        seen = set()
        while value is not None and value not in seen and (node := value.producer()) and LAYOUT not in value.meta:
            seen.add(value)
            if (node.domain, node.op_type) == (DOMAIN, "Recv"):
                value = self._sent.get((get_node_group(node), self._ordinals.get(node))) or value
            elif (node.domain, node.op_type) == ("", "Identity"):
                value = node.inputs[0]
        return value

    def _describe(self, value: ir.Value | None) -> tuple[Hashable, list[ir.Value | None]]:
        """Return a label for how `value` is computed, and the values that it is computed from."""
        if value is None:
            return None, []
        unique: tuple[Hashable, list[ir.Value | None]] = value, []  # equal to no value of another rank
        node, tensor = value.producer(), value.const_value
        if LAYOUT in value.meta:
            return unique
        if tensor is not None:
            is_small = tensor.size <= MAX_TRACKED_ELEMENTS and tensor.dtype != ir.DataType.STRING
            return (tensor.dtype, str(tensor.shape), tensor.tobytes() if is_small else tensor.name), []
        if node is None:
            if owner := self._owners.get(value.graph):  # type: ignore[arg-type]
                label = _get_body_input_label(owner, get_subgraphs(owner)["body"].inputs.index(value))
                return ("argument", self._get_depth(owner), label), list(iter_body_input_sources(owner, value))
            return unique if value in self._computed_at_startup else (("input", value.name), [])
        if node.domain == DOMAIN and node.op_type in ("Broadcast", "AllReduce", "AllGather"):
            return (node.op_type, get_node_group(node), self._ordinals.get(node), value.index()), []
        if (node.domain, node.op_type) == (DOMAIN, BARRIER):
            return self._describe(node.inputs[node.outputs.index(value)])
        if is_control_flow(node):
            label = _get_output_label(node, node.outputs.index(value))
            return (node.op_type, label), list(iter_output_sources(node, value))
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        if is_float or node.domain or get_traits(node).random or get_subgraphs(node):
            return unique
        return (node.op_type, get_attribute_items(node), value.index()), list(node.inputs)

    def _get_depth(self, node: ir.Node | None) -> int:
        return 0 if node is None or node.graph is None else 1 + self._get_depth(self._owners.get(node.graph))


def get_node_group(node: ir.Node) -> tuple[int, ...]:
    """Return the ranks that take part in the communication `node`."""
    return tuple(node.attributes.get_ints("group", ()))


def _get_body_input_label(loop: ir.Node, position: int) -> Hashable:
    """Return a label for an input of a loop body. `position` differs between stages, which drop unused inputs."""
    signature = LoopSignature.from_node(loop)
    for index, scanned in enumerate(signature.scanned):
        if scanned.input_index == position:
            return scanned.axis, loop.attributes.get_ints("scan_input_directions", [0] * (index + 1))[index]
    return "carry" if any(carry.input_index == position for carry in signature.carries) else position


def _get_output_label(node: ir.Node, position: int) -> Hashable:
    if node.op_type == "If":
        return tuple(get_subgraphs(node))
    for index, stacked in enumerate(LoopSignature.from_node(node).stacked):
        if stacked.output_index == position:
            return stacked.axis, node.attributes.get_ints("scan_output_directions", [0] * (index + 1))[index]
    return "carry"
