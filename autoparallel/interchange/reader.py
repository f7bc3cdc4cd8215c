"""Converts a model's multi-device annotations into the annotations of a `DistContext`."""

from collections import Counter
from contextlib import suppress

import onnx_ir as ir

from autoparallel.completion import DistContext
from autoparallel.errors import InputError
from autoparallel.interchange.devices import DevicePlacement, DeviceUsage, infer_mesh, map_devices
from autoparallel.interchange.specs import parse_layout, parse_placement
from autoparallel.ir import Program
from autoparallel.ir.block import describe_node
from autoparallel.sharding import ProcessMesh, Shape, TensorDistAttr
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.roles import PIPELINE, get_stage_count

_IGNORE_HINT = "Or ignore the model's annotations with --ignore-annotations."
_MAX_LISTED_ERRORS = 8

type _Entries = list[tuple[ir.Node, ir.NodeDeviceConfiguration]]


def find_annotated_mesh(program: Program, device_count: int) -> ProcessMesh | None:
    """Return the mesh of `device_count` devices that the model's annotations imply, or None without annotations."""
    if (configuration := _find_configuration(program, device_count)) is None:
        return None
    with suppress(InputError):
        if "=" in configuration.name and (named := ProcessMesh(configuration.name)).size == device_count:
            return named
    return infer_mesh(_collect_device_usage(_get_entries(program, configuration), device_count), device_count)


def _get_entries(program: Program, configuration: ir.ModelConfiguration) -> _Entries:
    entries = ((node, entry) for node in program.model.graph.all_nodes() for entry in node.device_configurations)
    return [(node, entry) for node, entry in entries if entry.configuration == configuration]


def _collect_device_usage(entries: _Entries, device_count: int) -> DeviceUsage:
    """Count the placements and stages of `entries`. Invalid specs are skipped; `apply_annotations` reports them."""
    placements: Counter[DevicePlacement] = Counter()
    stages: dict[int, set[int]] = {}
    for node, entry in entries:
        stage_devices = set() if entry.pipeline_stage is None else stages.setdefault(entry.pipeline_stage, set())
        for spec in entry.sharding_specs:
            with suppress(InputError):
                placements[placement := parse_placement(spec, device_count)] += 1
                if spec.value and any(value.name == spec.value.name for value in node.outputs):
                    stage_devices.update(placement.devices)
    return DeviceUsage(placements, stages)


def _find_configuration(program: Program, device_count: int) -> ir.ModelConfiguration | None:
    """Return the first device configuration with `device_count` devices that some node uses."""
    used = {entry.configuration for node in program.model.graph.all_nodes() for entry in node.device_configurations}
    if unknown := used.difference(program.model.device_configurations):
        name = min(entry.name if entry else "" for entry in unknown)
        raise InputError(f"the model's nodes name the device configuration '{name}', which it lacks.\n{_IGNORE_HINT}")
    available = [entry for entry in program.model.device_configurations if entry in used]
    match = next((entry for entry in available if entry.num_devices == device_count), None)
    if available and match is None:
        listed = " or ".join(f"{entry.num_devices} ('{entry.name}')" for entry in available)
        raise InputError(
            f"the model is annotated for {listed} devices, not for {device_count}.\nGive that many. {_IGNORE_HINT}"
        )
    return match


def apply_annotations(context: DistContext) -> tuple[list[str], list[str]]:
    """Add the model's annotations to `context`, and return notes and warnings. The user's layouts take precedence."""
    program, mesh = context.program, context.mesh
    if (configuration := _find_configuration(program, mesh.size)) is None:
        return [], []
    entries = _get_entries(program, configuration)
    mapping = map_devices(_collect_device_usage(entries, mesh.size), mesh)
    errors: list[str] = []
    deviations: dict[ir.Value, str] = {}
    requested: list[tuple[ir.Node, ir.Value, TensorDistAttr]] = []
    for node, entry in entries:
        result_stages: set[int] = set()
        for spec in entry.sharding_specs:
            try:
                value, shape = _find_annotated_value(spec, node, program)
                placement = parse_placement(spec, mesh.size)
                match = mapping.matches[placement]
                requested.append((node, value, attr := parse_layout(spec, shape, mesh, match.axes)))
            except InputError as error:
                errors.append(f"{describe_node(node)}, '{spec.value.name if spec.value else ''}': {error}")
                continue
            if not match.is_exact and value not in context.annotations:
                deviations.setdefault(value, f"'{value.name}', annotated for the devices {placement}, is {attr}")
            if value in node.outputs:
                result_stages.update(match.stages)
        stage = None if entry.pipeline_stage is None else mapping.stages[entry.pipeline_stage]
        if stage is None and len(result_stages) == 1:  # inferred from the devices of its results
            (stage,) = result_stages
        if stage is not None and stage >= get_stage_count(mesh):
            errors.append(
                f"{describe_node(node)}: the mesh {mesh} has no stage {entry.pipeline_stage}; "
                f"the model has {len(mapping.stages)}, which lie along {PIPELINE.name}"
            )
        elif stage is not None and get_stage_count(mesh) > 1:
            context.node_stages[node] = stage
    if errors:
        lines = "".join(f"\n  {message}" for message in errors[:_MAX_LISTED_ERRORS])
        more = f"\n  and {len(errors) - _MAX_LISTED_ERRORS} more" if len(errors) > _MAX_LISTED_ERRORS else ""
        raise InputError(f"some of the model's annotations are invalid:{lines}{more}\nCorrect them. {_IGNORE_HINT}")
    overridden = [value.name for _, value, _ in requested if value in context.annotations]
    _add_layouts(context, requested)
    notes = [f"The plan keeps to the model's own annotations for '{configuration.name}'."]
    if overridden:
        notes.append(f"Your layouts take their place where both name a value, such as '{overridden[0]}'.")
    if mapping.devices != tuple(range(mesh.size)):
        notes.append(f"The ranks, from 0, stand for its devices {', '.join(map(str, mapping.devices))}.")
    return notes, _format_deviations(list(deviations.values()), mesh)


def _format_deviations(deviations: list[str], mesh: ProcessMesh) -> list[str]:
    if not deviations:
        return []
    others = f" The same goes for {len(deviations) - 1} more." * (len(deviations) > 1)
    return [f"The mesh {mesh} cannot express an annotation, so the nearest layout is used: {deviations[0]}.{others}"]


def _find_annotated_value(spec: ir.ShardingSpec, node: ir.Node, program: Program) -> tuple[ir.Value, Shape]:
    name = spec.value.name if spec.value else None  # the loader may have replaced the value itself
    value = next((operand for operand in (*node.inputs, *node.outputs) if operand and operand.name == name), None)
    if value is None:
        raise InputError("it is not an input or output of that node")
    shape = program.facts.infos[value].shape
    if shape is None and spec.sharded_dims:
        raise InputError("its number of dims is unknown")
    return value, shape or ()


def _add_layouts(context: DistContext, requested: list[tuple[ir.Node, ir.Value, TensorDistAttr]]) -> None:
    """Give each value the layout that its producer names, or else its first consumer. Other consumers get a copy."""
    layouts: dict[ir.Value, TensorDistAttr] = {}
    for node, value, attr in requested:
        if not attr.dims or value in context.annotations:  # a scalar, or the user has annotated it
            continue
        if layouts.setdefault(value, attr) != attr:
            copy = ir.node("Identity", [value], outputs=[ir.Value(name=f"{value.name}/{len(layouts)}")])
            node.prepend(copy)
            for input_index in (index for index, operand in enumerate(node.inputs) if operand is value):
                node.replace_input_with(input_index, copy.outputs[0])
            layouts[copy.outputs[0]] = attr
    context.program.invalidate_facts()
    context.annotations.update((value, _format_with_factors(attr)) for value, attr in layouts.items())
    context.program.pinned.update(layouts)


def _format_with_factors(attr: TensorDistAttr) -> str:
    """Return a layout such as `_,24:tp`. With a bare `_,tp` the planner could shard any factor of the dim."""
    return ",".join("*".join(map(str, dim)) if get_dim_axes(dim) else "_" for dim in attr.dims)
