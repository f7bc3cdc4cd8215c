"""Converts the trained weights to graph inputs: master copies in float32 or wider."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from autoparallel.autodiff.registry import get_cotangent_dtype
from autoparallel.errors import InputError
from autoparallel.formats.metadata import ROUNDING, Rounding
from autoparallel.ir import Program
from autoparallel.pass_api import SLICE_ORIGIN


class SliceCoverageError(InputError):
    """The slices of a weight overlap or leave a gap."""


@dataclass(frozen=True)
class MasterWeight:
    value: ir.Value
    initial_tensor: ir.TensorProtocol
    source_name: str  # the source model's weight, of which this may be a slice
    bounds: tuple[int, int, int | None]  # the axis, start and stop

    def freeze(self) -> None:
        """Convert the input back to an initializer."""
        value, graph = self.value, self.value.graph
        assert graph is not None
        graph.inputs.remove(value)
        for cast in value.consumers() if value.dtype != self.initial_tensor.dtype else ():
            cast.outputs[0].replace_all_uses_with(value)
            graph.remove(cast, safe=True)
        value.dtype, value.const_value = self.initial_tensor.dtype, self.initial_tensor
        graph.initializers.add(value)


def create_master_weights(program: Program, trained: Collection[str]) -> list[MasterWeight]:
    """Convert each initializer that is named in `trained`, or is a slice of one, to an input."""
    graph, masters = program.model.graph, []
    main = program.main_block
    first_consumers = {value: node for node in reversed(graph) for value in main.get_used_values(node)}
    for name, value in list(graph.initializers.items()):
        source_name, *bounds = value.meta.get(SLICE_ORIGIN, (name, 0, 0, None))
        if source_name not in trained or value not in first_consumers or (tensor := value.const_value) is None:
            continue
        del graph.initializers[name]
        value.const_value, value.shape = None, ir.Shape(tensor.shape.numpy())
        value.type = ir.TensorType(get_cotangent_dtype(tensor.dtype))
        graph.inputs.append(value)
        if value.dtype != tensor.dtype:
            _cast_for_consumers(value, tensor.dtype, first_consumers[value])
        masters.append(MasterWeight(value, tensor, source_name, tuple(bounds)))
    program.invalidate_facts()
    return masters


def _cast_for_consumers(master: ir.Value, dtype: ir.DataType, first_consumer: ir.Node) -> None:
    rounded = ir.val(f"{master.name}/rounded_master", dtype, master.shape)
    master.replace_all_uses_with(rounded)
    metadata: dict[str, str] = {ROUNDING: Rounding.ALWAYS}
    first_consumer.prepend(ir.node("Cast", [master], {"to": int(dtype)}, outputs=[rounded], metadata_props=metadata))


def check_slice_coverage(masters: list[MasterWeight], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise SliceCoverageError unless the slices of each weight cover its shape in `shapes` exactly once.

    Overlapping slices would diverge in training, and a weight with a gap could not be reassembled.
    """
    by_source = defaultdict(list)
    for master in masters:
        by_source[master.source_name].append(master)
    for name, slices in by_source.items():
        axes, starts, stops = zip(*sorted((master.bounds for master in slices), key=lambda bounds: bounds[1]))
        is_sliced = stops != (None,)
        if is_sliced and (len(set(axes)) > 1 or (*starts, shapes[name][axes[0]]) != (0, *stops)):
            raise SliceCoverageError(f"a pass split the weight '{name}' into slices that overlap or leave a gap")
