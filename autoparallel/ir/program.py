"""`Program`, the compiler's representation of the source model."""

from collections.abc import Collection, Iterator
from functools import cached_property

import onnx_ir as ir

from autoparallel.errors import InputError, suggest_name
from autoparallel.formats.model_metadata import SourceDescription
from autoparallel.ir.block import Block
from autoparallel.ir.dims import mark_dim_free
from autoparallel.ir.inference import Facts, infer_program
from autoparallel.ir.printer import format_block, format_type
from autoparallel.ir.training_step import TrainingStepInfo


class Program:
    """A source model in normal form, as `load` returns it and as source passes edit it.

    Its nodes are topologically sorted, its local functions are inlined, and its constants are initializers.

    Args:
        model: An `onnx_ir` model that is already in that form.

    Attributes:
        main_block: The top-level block.
        pinned: The annotated values, which a pass must keep.
        applied_passes: The names of the source passes that have run.
        defaults: The default value of each input that may be omitted, by name.
        listed_weights: The initializers that the file also lists as inputs, but that cannot be fed.
        unsqueezed_outputs: For each scalar input that may be fed with the shape [1], the outputs that gain that dim.
        description: The metadata of the file that the model was loaded from.
        training_step: The structure of the training step, if the program has been converted to one.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.main_block = Block(model.graph)
        self.pinned: set[ir.Value] = set()
        self.applied_passes: list[str] = []
        self.defaults: dict[str, ir.TensorProtocol] = {}
        self.listed_weights: tuple[str, ...] = ()
        self.unsqueezed_outputs: dict[str, tuple[str, ...]] = {}
        self.description: SourceDescription | None = None
        self.training_step: TrainingStepInfo | None = None

    def __str__(self) -> str:
        def describe(value: ir.Value) -> str:
            info = self.facts.infos[value]
            return format_type(info.dtype, info.shape)

        return format_block(self.main_block, describe)

    @property
    def opset(self) -> int:
        """The model's version of the standard ONNX domain."""
        return self.model.opset_imports[""]

    @property
    def blocks(self) -> list[Block]:
        """The main block and all nested blocks, each before its own bodies."""
        return list(self.main_block.walk())

    def values(self) -> Iterator[ir.Value]:
        """Yield every input, initializer and node output of every block."""
        for block in self.main_block.walk():
            yield from block.defined_values

    @cached_property
    def facts(self) -> Facts:
        """The results of shape inference, computed on first use. `facts.infos` has the `TensorInfo` of each value."""
        return infer_program(self.model)

    def copy(self) -> Program:
        """Return a copy that shares only weight data with this program. It has no pinned values or training step."""
        copy = Program(self.model.clone())
        copy.applied_passes = list(self.applied_passes)
        copy.defaults, copy.listed_weights = dict(self.defaults), self.listed_weights
        copy.unsqueezed_outputs, copy.description = dict(self.unsqueezed_outputs), self.description
        return copy

    def free_dims(self, names: Collection[str]) -> None:
        """Give each input dim that has one of these `names` an independent size.

        Raises:
            InputError: If no input has a dynamic dim of such a name.
        """
        declared = self.facts.declared_names if names else {}
        for name in names:
            if name not in (*declared, *declared.values()):
                hint = suggest_name(name, declared.values())
                raise InputError(f"the model's inputs have no dynamic dim '{name}' to free. {hint}")
            mark_dim_free(self.model, name if name in declared.values() else declared[name])
            self.invalidate_facts()

    def register_constants(self) -> None:
        """Add each constant that a node reads but that belongs to no graph to the main graph's initializers."""
        initializers = self.model.graph.initializers
        for value in self.main_block.captures:
            value.name = value.name or "constant"
            while value.name in initializers:
                value.name += "'"
            initializers.add(value)

    def invalidate_facts(self) -> None:
        """Discard `facts`, so that they are inferred again on next use. Call it after an edit that outdates them."""
        self.__dict__.pop("facts", None)
