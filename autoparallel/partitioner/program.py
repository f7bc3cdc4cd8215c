"""`RankProgram`, and the last step of building it: converting the main and startup blocks to ONNX models."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN, VERSION
from autoparallel.ir import Block
from autoparallel.ir.printer import format_block, format_type
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.meta import LAYOUT, PINNED


@dataclass(frozen=True)
class RankProgram:
    """The program of one rank. Its values have local shapes.

    Attributes:
        rank_id: The rank's number in the mesh.
        main: The model that runs in every step.
        startup: The model that runs once at load. Its outputs bind by name to inputs of `main`.
        size_inputs: For each symbol, the name of the input of `main` that receives its global size.
    """

    rank_id: int
    main: ir.Model
    startup: ir.Model
    size_inputs: Mapping[str, str]

    @property
    def main_block(self) -> Block:
        """The top-level block of `main`."""
        return Block(self.main.graph)

    @property
    def startup_block(self) -> Block:
        """The top-level block of `startup`."""
        return Block(self.startup.graph, name="startup")

    @property
    def pinned(self) -> set[ir.Value]:
        """The values that a pass must keep: annotated values and the results of run-time checks."""
        return {value for block in self.main_block.walk() for value in block.defined_values if PINNED in value.meta}

    def __str__(self) -> str:
        def describe(value: ir.Value) -> str:
            text = format_type(value.dtype, value.shape) if isinstance(value.type, ir.TensorType) else ""
            return f"{text} @{value.meta[LAYOUT]}" if LAYOUT in value.meta else text

        blocks = (block for block in (self.startup_block, self.main_block) if len(block) or block.outputs)
        return "\n".join(format_block(block, describe) for block in blocks)


def finish_program(builder: Builder, source: ir.Model, required_symbols: Container[str] = ()) -> RankProgram:
    """Convert the builder's blocks to models. Each of `required_symbols` gets a size input even if no node reads it."""
    builder.guards.apply(builder)
    main, startup = builder.main_block, builder.startup_block
    _create_groups(builder)
    candidates = builder.sizes.inputs.items()
    size_inputs = {symbol: value for symbol, value in candidates if value.uses() or symbol in required_symbols}
    interface = [*main.inputs, *main.outputs]
    main.graph.inputs.extend(size_inputs.values())
    # Two models cannot share a value. The startup model gets its own copy of each constant that it reads.
    for value in startup.captures:
        _replace_uses(startup, value, ir.Value(name=value.name, type=value.type, const_value=value.const_value))
    # Each startup result that the main model reads becomes a startup output and a main input, under one name.
    startup_results = [value for value in main.captures if value.const_value is None]
    main_inputs = [_replace_uses(main, value, _make_input_like(value)) for value in startup_results]
    startup.graph.outputs.extend(startup_results)
    main.graph.inputs.extend(main_inputs)
    assign_unique_names([main, startup], interface)
    for result, main_input in zip(startup_results, main_inputs):
        result.name = main_input.name

    def make_model(block: Block) -> ir.Model:
        block.graph.opset_imports.update({**source.opset_imports, DOMAIN: VERSION})
        return ir.Model(block.graph, ir_version=source.ir_version, producer_name="autoparallel")

    names = {symbol: value.name or "" for symbol, value in size_inputs.items()}
    return RankProgram(builder.rank, make_model(main), make_model(startup), names)


def _create_groups(builder: Builder) -> None:
    """Prepend the CreateGroup nodes to the startup block. Every rank creates every group, in the same order."""
    mesh, graph = builder.mesh, builder.startup_block.graph
    existing_nodes = list(graph)
    graph.remove(existing_nodes)
    with builder.within(builder.startup_block):
        for axes in sorted(builder.group_axes):
            builder.name_prefix = "+".join(axes)
            for first in mesh.get_group(0, tuple(axis for axis in mesh.axes if axis not in axes)):
                (token,) = builder.emit_node("CreateGroup", [], 1, DOMAIN, group=mesh.get_group(first, axes))
                token.type, token.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([])
    graph.extend(existing_nodes)


def _make_input_like(value: ir.Value) -> ir.Value:
    if value.type is None:
        raise AutoParallelError(f"a dist op reads '{value.name}' from the startup block, and has given it no type")
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def _replace_uses(block: Block, old: ir.Value, new: ir.Value) -> ir.Value:
    graphs = {inner.graph for inner in block.walk()}
    for node, position in old.uses():
        if node.graph in graphs:
            node.replace_input_with(position, new)
    return new


def _iter_named_interfaces(roots: Iterable[Block]) -> Iterator[ir.Value]:
    """Yield the inputs and outputs of the bodies of non-standard ops. BeamSearch, for one, finds them by name."""
    for block in (block for root in roots for block in root.walk()):
        if block.owner and block.owner.domain:
            yield from (*block.inputs, *block.outputs)


def assign_unique_names(roots: Iterable[Block], interface: Iterable[ir.Value]) -> None:
    """Make all value and node names unique, except in `interface`, and make captured constants initializers."""
    roots = list(roots)
    fixed = {*interface, *_iter_named_interfaces(roots)}
    used_names = {value.name for value in fixed}
    repeats: Counter[str] = Counter()

    def make_unique(name: str, used_names: set[str | None]) -> str:
        candidate = name
        while candidate in used_names:
            repeats[name] += 1
            candidate = f"{name}.{repeats[name]}"
        used_names.add(candidate)
        return candidate

    node_names: set[str | None] = set()
    for root in roots:
        constants, blocks = root.captures, list(root.walk())
        for value in (*constants, *(value for block in blocks for value in block.defined_values)):
            if value not in fixed:
                value.name = make_unique(value.name or "value", used_names)
        for node in (node for block in blocks for node in block):
            node.name = make_unique(node.name or node.op_type, node_names)
        for value in constants:
            root.graph.initializers.add(value)
