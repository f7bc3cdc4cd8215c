"""Writes a plan into a model as annotations. Any runtime can still run that model unsplit."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from autoparallel.errors import AutoParallelError
from autoparallel.formats.atomic_write import create_temporary_directory
from autoparallel.formats.saved_plan import METADATA_KEY
from autoparallel.interchange.saved_plan import build_saved_plan
from autoparallel.interchange.specs import build_spec
from autoparallel.ir import Program, maps
from autoparallel.plan import Plan, Slot
from autoparallel.sharding import TensorDistAttr

IR_VERSION = 11
INLINE_BYTES = 1 << 30
"""Above this many weight bytes, the weights go to an external data file. It is half of protobuf's limit."""
_SMALL_BYTES = 1024  # smaller tensors stay inline: ONNX Runtime's shape inference reads no external data


def _build_node_configurations(program: Program, plan: Plan) -> Iterator[tuple[ir.Node, ir.NodeDeviceConfiguration]]:
    """Yield the annotation of each node of `program`, except those that a pass replaced in `plan.program`."""
    configuration = ir.ModelConfiguration(str(plan.mesh), plan.mesh.size)
    planned = {(block.path, v.name): node for block in plan.program.blocks for node in block for v in node.outputs}
    for block in program.blocks:
        for node in block:
            copy = planned.get((block.path, next((value.name for value in node.outputs if value.name), None)))
            if copy is None or copy not in plan.graph.live_ops or copy.op_type != node.op_type:
                continue
            attrs: dict[str | None, TensorDistAttr | None] = {}
            attrs.update((v.name, plan.required.get(Slot(copy, i))) for i, v in enumerate(copy.inputs) if v)
            attrs.update((value.name, plan.produced.get(value)) for value in copy.outputs)
            stages = plan.get_stages(copy)
            tensors = dict.fromkeys(filter(None, (*node.inputs, *node.outputs)))
            layouts = ((value, attr) for value in tensors if (attr := attrs.get(value.name)) and attr.dims)
            # ONNX cannot express that the number of routed rows differs by rank.
            routed_sizes = plan.graph.routed_sizes
            specs = (build_spec(value, attr, stages) for value, attr in layouts if routed_sizes.isdisjoint(attr.shape))
            stage = stages[0] if len(stages) == 1 else None
            yield node, ir.NodeDeviceConfiguration(configuration, tuple(filter(None, specs)), stage)


def is_annotated_with(program: Program, plan: Plan) -> bool:
    """Return True if the annotations of `program` are exactly those of `plan`."""

    def summarize_spec(spec: ir.ShardingSpec) -> object:
        return spec.value and spec.value.name, spec.device, spec.index_to_device_group_map, spec.sharded_dims

    def summarize(entry: ir.NodeDeviceConfiguration) -> object:
        return entry.pipeline_stage, list(map(summarize_spec, entry.sharding_specs))

    expected = {node: [summarize(entry)] for node, entry in _build_node_configurations(program, plan)}
    nodes = program.model.graph.all_nodes()
    return all(list(map(summarize, node.device_configurations)) == expected.get(node, []) for node in nodes)


def write_annotated(program: Program, plan: Plan, path: Path) -> None:
    """Write `program` to `path` atomically, with `plan` in place of any previous annotations."""
    model, entries = program.model, dict(_build_node_configurations(program, plan))
    for node in model.graph.all_nodes():
        node.device_configurations = (entries[node],) if node in entries else ()
    model.device_configurations = (ir.ModelConfiguration(str(plan.mesh), plan.mesh.size),)
    model.ir_version = max(model.ir_version, IR_VERSION)
    model.metadata_props[METADATA_KEY] = build_saved_plan(plan).to_json()
    for value in model.graph.inputs:
        if value.name in program.defaults:
            value.const_value = program.defaults[value.name]
            model.graph.initializers.add(value)
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    is_large = sum(tensor.nbytes for tensor in weights if tensor and tensor.dtype != ir.DataType.STRING) > INLINE_BYTES
    names = [f"{path.name}.data", path.name] if is_large else [path.name]
    try:
        with create_temporary_directory(path.parent) as directory:
            if is_large:
                ir.external_data.unload_from_model(model, directory, names[0], size_threshold_bytes=_SMALL_BYTES)
            (directory / path.name).write_bytes(maps.to_proto(model).SerializeToString())
            for name in names:
                (directory / name).replace(path.with_name(name))
    except OSError as error:
        raise AutoParallelError(f"cannot write {path}: {error.strerror or error}") from error
