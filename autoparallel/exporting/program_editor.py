"""Edits a rank's main program to give it the inputs and outputs of an export."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx import ModelProto

from autoparallel.formats.batching import METADATA_KEY
from autoparallel.formats.metadata import PROGRAM_VERSION
from autoparallel.ir import Block, maps
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.program import assign_unique_names
from autoparallel.sharding import ProcessMesh


class ProgramEditor:
    """`builder` appends to the main graph, which starts with no outputs. `results` has the original ones by name."""

    def __init__(self, main: ir.Model, mesh: ProcessMesh, rank: int) -> None:
        self.model = main
        self.model.metadata_props.pop(METADATA_KEY, None)  # an export has no micro-batches
        self.model.metadata_props.pop(PROGRAM_VERSION, None)  # an export has a separate format version
        self.graph = self.model.graph
        self.builder = Builder(self.model.opset_imports[""], mesh, rank, ())
        self.builder.main_block = self.builder.block = Block(self.graph)
        self.results = {value.name or "": value for value in self.graph.outputs}
        self.graph.outputs.clear()
        self._original_values = self._collect_values()

    @contextmanager
    def insert_at_start(self) -> Iterator[None]:
        """Put the nodes that are emitted inside this context before all other nodes."""
        nodes = list(self.graph)
        self.graph.remove(nodes)
        yield
        self.graph.extend(nodes)

    def finish(self) -> ModelProto:
        """Return the model. Inputs and outputs keep their names, as do original values whose names do not collide."""
        self.builder.guards.apply(self.builder)
        interface = [*self.graph.inputs, *self.graph.outputs]
        interface_names = {value.name for value in interface}
        originals = self._collect_values() & self._original_values
        unchanged = [value for value in originals if value.name not in interface_names]
        assign_unique_names([self.builder.main_block], [*interface, *unchanged])
        return maps.to_proto(self.model)

    def _collect_values(self) -> set[ir.Value]:
        return {value for block in self.builder.main_block.walk() for value in block.defined_values}
