"""Chooses the axes along which a rank's Scan slices its inputs and stacks its outputs.

For any axis but the first, ONNX Runtime transposes the tensor internally, which crashes the process on an empty shard.
So a rank whose shard may be empty uses a guarded Transpose and scans the first axis.
"""

from typing import Any

import onnx_ir as ir

from autoparallel.ir import Block, TensorInfo
from autoparallel.ir.control_flow import LoopSignature
from autoparallel.partitioner.builder import Builder
from autoparallel.partitioner.builder.nodes import declare_type
from autoparallel.partitioner.values import LocalValues
from autoparallel.plan import Plan, Slot
from autoparallel.sharding import TensorDistAttr


class ScanAxisAdapter:
    def __init__(self, scan: ir.Node, plan: Plan, builder: Builder, values: LocalValues) -> None:
        self._scan, self._signature = scan, LoopSignature.from_node(scan)
        self._plan, self._builder, self._values = plan, builder, values

    def prepare_inputs(self, inputs: list[ir.Value | None], body: Block) -> dict[str, Any]:
        """Transpose the scanned `inputs` in place where needed, and return the Scan attributes to override."""
        input_axes = []
        for position, axis in self._signature.scanned:
            value, local = self._scan.inputs[position], inputs[position]
            assert value is not None and local is not None
            layout = self._plan.required[Slot(self._scan, position)]
            inputs[position] = self._transpose(local, value, layout, axis, undo=False)
            input_axes.append(self._get_local_axis(layout, axis))
        attributes: dict[str, Any] = {"scan_input_axes": input_axes}
        stacks = [(self._scan.outputs[index], axis) for _, index, axis in self._signature.stacked]
        if output_axes := [self._get_local_axis(self._plan.produced.get(value), axis) for value, axis in stacks]:
            attributes["scan_output_axes"] = output_axes
        if self._plan.stages:
            attributes |= self._add_counter_input(inputs, body, input_axes)
        return attributes

    def restore_results(self, results: list[ir.Value]) -> list[ir.Value]:
        """Transpose the stacked `results` back to the axis order of the source model."""
        for _, index, axis in self._signature.stacked:
            value = self._scan.outputs[index]
            if layout := self._plan.produced.get(value):
                with self._builder.assign_stages(self._plan.get_stages(value)):
                    results[index] = self._transpose(results[index], value, layout, axis, undo=True)
        return results

    def _get_local_axis(self, layout: TensorDistAttr | None, axis: int) -> int:
        return 0 if layout is None or self._builder.get_guard_lengths(layout.dims) else axis

    def _transpose(self, local: ir.Value, value: ir.Value, layout: TensorDistAttr, axis: int, undo: bool) -> ir.Value:
        """Move `axis` of `local` to the front, or back if `undo`. Do nothing if this rank scans `axis` directly."""
        builder, original = self._builder, self._values.get_local_info(value, layout)
        shape = original.shape
        if shape is None or self._get_local_axis(layout, axis) % len(shape) == axis % len(shape):
            return local
        axis %= len(shape)
        permutation = [axis, *(dim for dim in range(len(shape)) if dim != axis)]
        result = original._replace(shape=tuple(shape[dim] for dim in permutation))
        if undo:
            declare_type(local, result)
            permutation, result = [permutation.index(dim) for dim in range(len(permutation))], original
        lengths = builder.get_guard_lengths(layout.dims)
        return builder.unless_empty(lengths, lambda: [builder.emit("Transpose", local, perm=permutation)], [result])[0]

    def _add_counter_input(self, inputs: list[ir.Value | None], body: Block, axes: list[int]) -> dict[str, Any]:
        """Add 0, 1, 2, ... as the first scanned input, so that a stage with no other one knows the trip count."""
        position, axis = self._signature.scanned[0]
        sequence = self._scan.inputs[position]
        assert sequence is not None
        if (shape := self._plan.program.facts.infos[sequence].shape) is None:
            return {}
        counter_info = TensorInfo(ir.DataType.INT64, (shape[axis],))
        inputs.insert(position, declare_type(self._builder.range(0, shape[axis]), counter_info))
        body.graph.inputs.insert(position, declare_type(ir.Value(name="trip"), counter_info._replace(shape=())))
        directions = self._scan.attributes.get_ints("scan_input_directions", [0] * len(axes))
        overrides = {"scan_input_axes": [0, *axes], "scan_input_directions": [0, *directions]}
        return {"num_scan_inputs": len(axes) + 1, **overrides}
