"""`Block`, a view of the main graph or of a node's body, and predicates on control-flow nodes."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

CONTROL_FLOW = ("If", "Loop", "Scan")
_GRAPH = ir.AttributeType.GRAPH


def is_control_flow(node: ir.Node) -> bool:
    return node.op_type in CONTROL_FLOW and not node.domain


def is_loop(node: ir.Node) -> bool:
    """Return True if `node` is a Loop or a Scan."""
    return is_control_flow(node) and node.op_type != "If"


def is_if(node: ir.Node) -> bool:
    return node.op_type == "If" and not node.domain


def get_subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    """Return the graph attributes of `node`, by name."""
    attributes = node.attributes.data  # bypasses the wrapper's slow views: every traversal calls this per node
    return {name: attr.value for name, attr in attributes.items() if attr.type is _GRAPH} if attributes else {}


def clone_body(body: ir.Graph, map_capture: Callable[[ir.Value], ir.Value]) -> ir.Graph:
    """Return a copy of `body` that reads `map_capture(value)` in place of each outer value that `body` captures."""
    graph = body.clone(allow_outer_scope_values=True)
    captures = set(Block(graph).captures)
    for node in graph.all_nodes():
        for index, value in enumerate(node.inputs):
            if value in captures:
                node.replace_input_with(index, map_capture(value))
    return graph


def new_graph(name: str) -> ir.Graph:
    return ir.Graph([], [], nodes=[], name=name)


def get_node_name(node: ir.Node) -> str:
    """Return the name of `node`, or else that of its first named output. Exporters often leave nodes unnamed."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def describe_node(node: ir.Node) -> str:
    """Return the text that identifies `node` in messages, such as `MatMul 'h'`."""
    return f"{node.op_type} '{get_node_name(node)}'"


@dataclass(frozen=True)
class Block:
    """A view of an `onnx_ir` graph that knows its position in the program. Iterating over it yields its nodes.

    Attributes:
        graph: The underlying graph.
        parent: The enclosing block, or None for a top-level block.
        owner: The node of `parent` that has this graph as an attribute, or None for a top-level block.
        name: The name of that attribute, such as "then_branch", or "main" or "startup" for a top-level block.
    """

    graph: ir.Graph
    parent: Block | None = None
    owner: ir.Node | None = None
    name: str = "main"

    def __iter__(self) -> Iterator[ir.Node]:
        return iter(self.graph)

    def __len__(self) -> int:
        return len(self.graph)

    @property
    def inputs(self) -> Sequence[ir.Value]:
        """The inputs of the graph."""
        return self.graph.inputs

    @property
    def outputs(self) -> Sequence[ir.Value]:
        """The outputs of the graph."""
        return self.graph.outputs

    @property
    def path(self) -> str:
        """The position of the block for messages, such as `main > Loop 'o' > body`."""
        if self.parent and self.owner:
            return f"{self.parent.path} > {describe_node(self.owner)} > {self.name}"
        return "main"

    @property
    def is_loop_body(self) -> bool:
        """True if the block is the body of a Loop or a Scan."""
        return self.owner is not None and self.owner.op_type in ("Loop", "Scan")

    def __bool__(self) -> bool:
        return True

    @property
    def scope_chain(self) -> Iterator[Block]:
        """This block and all blocks that enclose it, innermost first."""
        yield self
        if self.parent:
            yield from self.parent.scope_chain

    def get_used_values(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs of `node`, followed by the outer values that its bodies capture."""
        captured = (value for body in self.get_bodies(node).values() for value in body.captures)
        return [*filter(None, node.inputs), *captured]

    def get_nested_nodes(self, node: ir.Node) -> list[ir.Node]:
        """Return `node`, followed by all nodes in its bodies at any depth."""
        return [node, *(inner for body in get_subgraphs(node).values() for inner in body.all_nodes())]

    def get_bodies(self, node: ir.Node) -> dict[str, Block]:
        """Return the bodies of `node`, which must be in this block, by attribute name."""
        graphs = get_subgraphs(node)
        return {name: Block(graph, self, node, name) for name, graph in graphs.items()} if graphs else {}

    def walk(self) -> Iterator[Block]:
        """Yield this block and all blocks nested in it, each before its own bodies."""
        yield self
        for node in filter(get_subgraphs, self.graph):
            for body in self.get_bodies(node).values():
                yield from body.walk()

    @property
    def defined_values(self) -> list[ir.Value]:
        """The inputs, initializers and node outputs of this block, without those of nested blocks."""
        results = (value for node in self.graph for value in node.outputs if value.name)
        return [*self.graph.inputs, *self.graph.initializers.values(), *results]

    @property
    def captures(self) -> list[ir.Value]:
        """The outer values that this block or a block nested in it reads."""
        blocks = list(self.walk())
        defined = {value for block in blocks for value in block.defined_values}
        reads = (value for block in blocks for node in block for value in node.inputs if value is not None)
        return [value for value in dict.fromkeys(reads) if value not in defined]

    def remove_dead_nodes(
        self, pinned: Container[ir.Value], must_keep: Callable[[ir.Node], bool] = lambda node: False
    ) -> bool:
        """Remove the nodes and initializers that no output and no pinned value depends on.

        Args:
            pinned: Values to keep even if nothing reads them.
            must_keep: Returns True for a node to keep even if nothing reads its outputs.

        Returns:
            True if anything was removed.
        """

        def is_needed(value: ir.Value) -> bool:
            return bool(value.uses()) or value.is_graph_output() or value in pinned

        changed = False
        for node in reversed(self.graph):
            bodies = self.get_bodies(node).values()
            if any(map(is_needed, node.outputs)) or must_keep(node):
                for body in bodies:
                    changed |= body.remove_dead_nodes(pinned, must_keep)
                continue
            for inner in (inner for body in bodies for inner in body.graph.all_nodes()):
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
            self.graph.remove(node, safe=True)
            changed = True
        for name, value in list(self.graph.initializers.items()):
            if not is_needed(value):
                del self.graph.initializers[name]
                changed = True
        return changed

    def get_hoisting_target(self, defining_graph: ir.Graph) -> Block:
        """Return the outermost block, up to `defining_graph`, that is reached by leaving loops but no branch."""
        return next(block for block in self.scope_chain if block.graph is defining_graph or not block.is_loop_body)
