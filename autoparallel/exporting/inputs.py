"""Rewrites a rank's program to take the model's global inputs, and to derive its shards and sizes from them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir
from onnx import numpy_helper

from autoparallel.exporting.program_editor import ProgramEditor
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.formats.model_io import decode_default
from autoparallel.formats.values import parse_dtype
from autoparallel.ir import TensorInfo
from autoparallel.partitioner.assumptions import write_assumption_check
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.builder.sizes import SIZE_INFO
from autoparallel.partitioner.resharding import lower_reshard_op
from autoparallel.sharding import TensorDistAttr, find_reshard_path, parse_size
from autoparallel.sharding.sizes import get_symbols, symbol

DIMS_CHECK = "input dims of one name must be equal"
"""The name of the node that fails if they differ. A runtime shows it in its error message."""


def add_global_inputs(
    editor: ProgramEditor, manifest: Manifest, output_names: Collection[str] = (), symbols: Iterable[str] = ()
) -> dict[str, ir.Value]:
    """Return the new inputs by name: those that the nodes use, and those needed for `output_names` and `symbols`."""
    builder, graph = editor.builder, editor.graph
    local_inputs = {value.name or "": value for value in graph.inputs}
    used = {name: value for name, value in local_inputs.items() if value.uses()}
    size_inputs = {key: used[name] for key, name in manifest.size_inputs.items() if name in used}
    assumptions = manifest.assumptions if builder.rank == 0 else ()  # an export has no Session to check them
    assumed = (key for assumption in assumptions for key in get_symbols(parse_size(assumption.excess)))
    specs = _select_inputs(manifest.inputs, {*used, *output_names}, {*size_inputs, *symbols, *assumed})
    global_inputs = {spec.name: _create_global_input(spec, local_inputs.get(spec.name)) for spec in specs}
    graph.inputs[:] = list(global_inputs.values())
    for spec in (spec for spec in specs if spec.default):
        global_inputs[spec.name].const_value = ir.tensor(numpy_helper.from_array(decode_default(spec), spec.name))
        graph.initializers.add(global_inputs[spec.name])
    with editor.insert_at_start():
        _bind_sizes(builder, specs, global_inputs)
        for assumption in assumptions:
            write_assumption_check(builder, assumption)
        for key, value in size_inputs.items():
            value.replace_all_uses_with(builder.sizes.vector((symbol(key),)))
        for spec in (spec for spec in specs if spec.name in used):
            builder.name_prefix = spec.name
            shard = _emit_local_shard(builder, global_inputs[spec.name], get_io_layout(spec, manifest.mesh))
            used[spec.name].replace_all_uses_with(shard)
    return global_inputs


def _select_inputs(specs: Sequence[IOSpec], names: set[str], symbols: set[str]) -> list[IOSpec]:
    """Return the inputs in `names`, and for each missing symbol the input with the fewest dims that has it."""
    needed = {spec for spec in specs if spec.name in names}
    for key in sorted(symbols):
        candidates = [spec for spec in specs if key in (spec.shape or ())]
        if needed.isdisjoint(candidates):
            needed.add(min(candidates, key=lambda spec: len(spec.shape or ())))
    return [spec for spec in specs if spec in needed]


def _create_global_input(spec: IOSpec, local_input: ir.Value | None) -> ir.Value:
    if spec.dtype is None:
        return ir.Value(name=spec.name, type=local_input.type if local_input else None)
    dtype = ir.DataType.from_numpy(parse_dtype(spec.dtype))
    return ir.Value(name=spec.name, type=ir.TensorType(dtype), shape=get_declared_shape(spec))


def get_declared_shape(spec: IOSpec) -> ir.Shape | None:
    return None if spec.shape is None else ir.Shape(spec.shape)


def _bind_sizes(builder: Builder, specs: Sequence[IOSpec], global_inputs: Mapping[str, ir.Value]) -> None:
    """Bind each symbol to an input dim. The plan requires equal dims per name, which the program must check itself."""
    dynamic = [spec for spec in specs if any(isinstance(size, str) for size in spec.shape or ())]
    dims = [size for spec in dynamic for size in spec.shape or ()]
    if not dims:
        return
    builder.name_prefix = "sizes"
    shapes = (builder.emit("Shape", global_inputs[spec.name]) for spec in dynamic)
    sizes = builder.emit("Concat", *shapes, axis=0)
    first_indices = [dims.index(size) if isinstance(size, str) else index for index, size in enumerate(dims)]
    if first_indices != list(range(len(dims))):
        sizes = _emit_dims_check(builder, sizes, first_indices)
    for index in dict.fromkeys(first_indices):
        if isinstance(key := dims[index], str):
            builder.sizes.bind_to_element(key, sizes, index)


def _emit_dims_check(builder: Builder, sizes: ir.Value, first_indices: Sequence[int]) -> ir.Value:
    """Return `sizes` through a Reshape that fails if a size differs from its first occurrence. ONNX has no assert."""
    differences = builder.emit("Sub", sizes, builder.emit("Gather", sizes, builder.constant(first_indices)))
    excess = builder.reduce("ReduceSum", builder.emit("Abs", differences), [0])
    checked = builder.emit("Reshape", sizes, builder.emit("Add", excess, builder.constant([len(first_indices)])))
    builder.block.graph[-1].name = DIMS_CHECK
    return declare_type(checked, SIZE_INFO._replace(shape=(len(first_indices),)))


def _emit_local_shard(builder: Builder, global_input: ir.Value, attr: TensorDistAttr) -> ir.Value:
    if not attr.split_axes:
        return global_input
    assert global_input.dtype is not None
    shard = global_input
    for step in find_reshard_path(TensorDistAttr.replicated(attr.mesh, attr.shape), attr):
        assert not step.is_collective
        local = TensorInfo(global_input.dtype, step.target.get_local_shape(builder.rank))
        shard = declare_type(lower_reshard_op(builder, shard, global_input.dtype, step), local)
    return shard
