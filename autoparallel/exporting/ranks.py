"""Builds rank programs that take the model's global inputs. Rank 0 returns the global outputs."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx import ModelProto

from autoparallel.exporting.inputs import add_global_inputs, get_declared_shape
from autoparallel.exporting.program_editor import ProgramEditor
from autoparallel.exporting.shard_assembly import emit_assembly, get_assembly_symbols
from autoparallel.exporting.source import ExportSource
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.manifest import IOSpec, Manifest, get_io_layout
from autoparallel.ir import maps
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.resharding import cast_from_sliceable_type, get_sliceable_type

ROOT = 0


def build_rank_programs(source: ExportSource) -> Iterator[ModelProto]:
    """Return each rank's program. Communication is not yet lowered to the op library."""
    manifest = source.manifest
    editors = [ProgramEditor(maps.from_proto(main), manifest.mesh, rank) for rank, main in enumerate(source.mains)]
    input_names = {spec.name for spec in manifest.inputs}
    computed = [spec for spec in dict.fromkeys(manifest.outputs) if spec.name not in input_names]
    outputs = _add_root_inputs(editors[ROOT], manifest, computed)
    for editor in editors[ROOT + 1 :]:
        add_global_inputs(editor, manifest)
    for spec in computed:
        outputs[spec.name] = _gather_output(editors, spec, manifest)
    editors[ROOT].graph.outputs.extend(outputs[spec.name] for spec in manifest.outputs)
    return (editor.finish() for editor in editors)


def _add_root_inputs(root: ProgramEditor, manifest: Manifest, computed: list[IOSpec]) -> dict[str, ir.Value]:
    """Add the root's inputs, including those that are also outputs or whose sizes determine how shards interleave."""
    needed = {key for spec in computed for key in get_assembly_symbols(get_io_layout(spec, manifest.mesh))}
    return add_global_inputs(root, manifest, {spec.name for spec in manifest.outputs}, needed)


def _gather_output(editors: list[ProgramEditor], spec: IOSpec, manifest: Manifest) -> ir.Value:
    """Gather the shards of the output `spec` on the root, and return the global value."""
    root, attr = editors[ROOT].builder, get_io_layout(spec, manifest.mesh)
    stored = editors[min(spec.ranks)].results[spec.name]
    wide_type = _get_concat_type(stored) if attr.split_axes else None
    root.name_prefix, shards = spec.name, {}
    for owner in attr.owner_ranks:
        rank = min(spec.ranks) + owner  # `owner` is an offset from the stage's first rank
        builder, shard = editors[rank].builder, editors[rank].results[spec.name]
        builder.name_prefix = spec.name
        if wide_type:
            shard = _set_type(builder.cast(shard, wide_type), ir.TensorType(wide_type), shard.shape)
        shards[owner] = shard if rank == ROOT else _emit_transfer(builder, root, shard)
    global_output = emit_assembly(root, shards, attr)
    if wide_type and stored.dtype:
        global_output = cast_from_sliceable_type(root, global_output, stored.dtype)
    global_output.name = spec.name
    return _set_type(global_output, stored.type, get_declared_shape(spec))


def _get_concat_type(value: ir.Value) -> ir.DataType | None:
    """Return the wider type in which to concatenate the shards of `value`, or None if Concat supports its type."""
    wide = value.dtype and get_sliceable_type(value.dtype)
    return None if wide == value.dtype else wide


def _emit_transfer(sender: Builder, root: Builder, shard: ir.Value) -> ir.Value:
    group = sender.rank, root.rank
    (token,) = sender.emit_node("Send", [shard], 1, DOMAIN, group=group)
    _set_type(token, ir.TensorType(ir.DataType.INT64), ir.Shape([]))
    (received,) = root.emit_node("Recv", [], 1, DOMAIN, group=group)
    return _set_type(received, shard.type, shard.shape)


def _set_type(value: ir.Value, value_type: ir.TypeProtocol | None, shape: ir.Shape | None) -> ir.Value:
    value.type, value.shape = value_type, shape
    return value
