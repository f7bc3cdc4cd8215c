"""Builds the manifest's specs of the model's inputs and outputs."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from autoparallel.formats.manifest import DefaultValue, IOSpec
from autoparallel.ir import Program
from autoparallel.partitioner import RankProgram
from autoparallel.plan import Plan, Slot
from autoparallel.rules.traits import get_traits
from autoparallel.sharding import TensorDistAttr


def build_input_specs(plan: Plan, programs: Sequence[RankProgram]) -> tuple[IOSpec, ...]:
    source, specs = plan.program, []
    names = [{value.name for value in program.main.graph.inputs} for program in programs]
    for value in source.main_block.inputs:
        spec = _build_spec(source, value, plan.values[value], names)
        if spec.name in source.defaults:
            spec = replace(spec, default=_build_default(source.defaults[spec.name]))
        table_rows = min(_find_table_lengths(plan, value), default=None)
        specs.append(replace(spec, widens=source.unsqueezed_outputs.get(spec.name), table_rows=table_rows))
    return tuple(specs)


def build_output_specs(plan: Plan, programs: Sequence[RankProgram]) -> tuple[IOSpec, ...]:
    main = plan.program.main_block
    names = [{value.name for value in program.main.graph.outputs} for program in programs]
    layouts = {value: plan.required[Slot(main.graph, index)] for index, value in enumerate(main.outputs)}
    return tuple(_build_spec(plan.program, value, attr, names) for value, attr in layouts.items())


def _find_table_lengths(plan: Plan, value: ir.Value) -> Iterator[int]:
    """Yield the length of each table that every step indexes with `value`, such as an embedding with token ids."""
    source, uses = plan.program, list(value.uses())
    for node, index in uses:  # the loop appends the consumers of views
        if node.graph is not source.main_block.graph or node not in plan.ops:
            continue
        traits = get_traits(node)
        if traits.view and index == 0:
            uses += node.outputs[0].uses()
        elif traits.lookup_axis_attribute and index == 1:
            op = source.facts.ops[node]
            shape = op.input().shape
            if shape and isinstance(length := shape[op.attributes.get(traits.lookup_axis_attribute, 0)], int):
                yield length


def _build_spec(source: Program, value: ir.Value, attr: TensorDistAttr, names: Sequence[set[str | None]]) -> IOSpec:
    """Build the spec of `value`. `names` has the input names, or the output names, of each rank's program."""
    info = source.facts.infos[value]
    dtype = info.dtype and ("string" if info.dtype == ir.DataType.STRING else info.dtype.numpy().name)
    shape = None if info.shape is None else tuple(size if isinstance(size, int) else str(size) for size in info.shape)
    ranks = tuple(rank for rank, rank_names in enumerate(names) if value.name in rank_names)
    container = _format_type(onnx.TypeProto.FromString(info.container)) if info.container else None
    return IOSpec(value.name or "", dtype or None, shape, str(attr), ranks, container)


def _format_type(type_proto: onnx.TypeProto) -> str:
    get_type_name = onnx.TensorProto.DataType.Name
    match type_proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_format_type(type_proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_format_type(type_proto.optional_type.elem_type)})"
        case "map_type":
            map_type = type_proto.map_type
            return f"map({get_type_name(map_type.key_type).lower()},{_format_type(map_type.value_type)})"
    return f"tensor({get_type_name(type_proto.tensor_type.elem_type).lower()})"


def _build_default(tensor: ir.TensorProtocol) -> DefaultValue:
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        return DefaultValue(array.shape, tuple(bytes(item).decode(errors="replace") for item in array.flat))
    return DefaultValue(array.shape, b64encode(np.ascontiguousarray(array).tobytes()).decode())
