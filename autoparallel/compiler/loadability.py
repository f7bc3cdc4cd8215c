"""Checks that ONNX Runtime can load the rank programs, by loading a probe of each.

A probe is a copy of a program in which graph inputs replace the weights, and the outputs of the ops that only a
worker provides: communication and custom ops.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache

import onnx
import onnx_ir as ir
from onnx import GraphProto, NodeProto, helper

from autoparallel.errors import AutoParallelError, InputError, format_error, get_root_cause
from autoparallel.formats.communication import DOMAIN
from autoparallel.ir import maps
from autoparallel.ir.op import INDEX_TYPES, MAX_TRACKED_ELEMENTS, MAX_TRACKED_FLOATS
from autoparallel.ir.op_schemas import import_onnxruntime
from autoparallel.onnx_graph.ort_workarounds import apply_subgraph_workarounds
from autoparallel.onnx_graph.traversal import get_subgraphs, walk_graphs
from autoparallel.onnx_graph.value_types import get_declared_types
from autoparallel.partitioner import RankProgram
from autoparallel.plan import Plan
from autoparallel.sharding.roles import get_pipeline_group

_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")
_MISSING_KERNEL_MARKERS = ("NOT_IMPLEMENTED", "contrib_ops/cpu")  # the latter: a kernel rejects what its schema allows


def check_loadable(plan: Plan, programs: Sequence[RankProgram]) -> list[str]:
    """Load the first and last rank of each stage, which have the largest and smallest shards. Return warnings."""
    mesh = plan.mesh
    for rank in sorted({*get_pipeline_group(mesh, 0), *get_pipeline_group(mesh, mesh.size - 1)}):
        program = programs[rank]
        if not (rank_error := _find_load_error(program.main) or _find_load_error(program.startup)):
            continue
        source_error = _find_load_error(plan.program.model)
        if source_error and _is_missing_kernel(source_error) and _is_missing_kernel(rank_error):
            if _may_run_on_gpu(plan):
                cause = format_error(source_error)
                return [f"ONNX Runtime cannot run this model on the CPU, so give a --provider. {cause}"]
        elif not source_error or _is_missing_kernel(source_error):
            raise AutoParallelError(
                f"ONNX Runtime cannot load the program of rank {rank}: {format_error(rank_error)}\n"
                "This is a bug in the partitioner. Replicate that op's inputs with --shard, and please report it."
            )
        raise InputError(f"ONNX Runtime cannot load the model, split or not: {format_error(source_error)}")
    return []


def _is_missing_kernel(error: Exception) -> bool:
    return any(marker in str(error) for marker in _MISSING_KERNEL_MARKERS)


def _may_run_on_gpu(plan: Plan) -> bool:
    """Return True for the nccl backend, or if the model has non-standard ops or floats other than float32."""
    if plan.request.cluster.backend == "nccl":
        return True
    ops = set(plan.program.facts.ops.values())
    dtypes = {info.dtype for op in ops for info in (*op.inputs, *op.outputs) if info and info.dtype}
    has_other_floats = any(dtype.is_floating_point() and dtype != ir.DataType.FLOAT for dtype in dtypes)
    return has_other_floats or any(op.domain not in _STANDARD_DOMAINS for op in ops)


def _find_load_error(model: ir.Model) -> Exception | None:
    if all(node.domain == DOMAIN for node in model.graph) and not model.graph.outputs:
        return None
    probe = _Probe(_serialize_without_weights(model)).model
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        ort.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no common base class
        return error
    return None


def _serialize_without_weights(model: ir.Model) -> onnx.ModelProto:
    """Return `model` as a proto whose weights refer to a nonexistent external file. `model` is unchanged."""
    with ExitStack() as restore:
        for value in (value for graph in model.graphs() for value in graph.initializers.values()):
            tensor = value.const_value
            if tensor is not None and _is_weight(tensor):
                restore.callback(setattr, value, "const_value", tensor)
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor("nowhere", 0, 0, tensor.dtype, shape=shape, name=value.name or "")
        try:
            return maps.to_proto(model)
        except ir.serde.SerdeError as error:
            raise AutoParallelError(f"cannot store the programs as ONNX: {get_root_cause(error)}") from error


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    """Return False for small tensors: they may be sizes, axes or scales, which ONNX Runtime checks at load."""
    max_elements = MAX_TRACKED_ELEMENTS if tensor.dtype in INDEX_TYPES else MAX_TRACKED_FLOATS
    return tensor.dtype != ir.DataType.STRING and tensor.size > max_elements


class _Probe:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self._types = get_declared_types(graph)
        self._untyped: set[str] = set()  # outputs of custom ops and values that depend on them, which the probe omits
        self._rewrite(graph)
        outputs = {value.name for value in graph.output} - self._untyped
        del graph.output[:]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(outputs))
        apply_subgraph_workarounds(graph)

    def _rewrite(self, graph: GraphProto) -> None:
        del graph.value_info[:]
        new_inputs = {}
        for index in reversed(range(len(graph.initializer))):
            if (weight := graph.initializer[index]).external_data:
                new_inputs[weight.name] = helper.make_tensor_type_proto(weight.data_type, weight.dims)
                del graph.initializer[index]
        dropped = [index for index, node in enumerate(graph.node) if not self._try_keep_node(node)]
        for index in reversed(dropped):
            new_inputs.update((name, self._types[name]) for name in graph.node[index].output if name in self._types)
            del graph.node[index]
        inputs = self.model.graph.input
        if graph is self.model.graph:
            inputs.extend(helper.make_value_info(name, value_type) for name, value_type in new_inputs.items())
        elif new_inputs:  # two bodies may use one name
            names = {name: f"{name}/{DOMAIN}/{len(inputs)}" for name in new_inputs}
            inputs.extend(helper.make_value_info(names[name], value_type) for name, value_type in new_inputs.items())
            _rename_uses(graph, names)

    def _try_keep_node(self, node: NodeProto) -> bool:
        """Return True if the probe can contain `node`, and rewrite its subgraphs."""
        is_supported = _is_built_in(node) and self._untyped.isdisjoint(node.input)
        for body in get_subgraphs(node) if is_supported else ():
            self._rewrite(body)
            is_supported &= self._untyped.isdisjoint(value.name for value in body.output)
        if not is_supported:
            self._untyped.update(name for name in node.output if name and name not in self._types)
        return is_supported


def _rename_uses(graph: GraphProto, names: Mapping[str, str]) -> None:
    for block in walk_graphs(graph):
        for node in block.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        for value in block.output:
            value.name = names.get(value.name, value.name)


def _is_built_in(node: NodeProto) -> bool:
    if node.domain == DOMAIN:
        return False
    return node.domain in _STANDARD_DOMAINS or (node.domain, node.op_type) in _get_ort_op_types()


@cache
def _get_ort_op_types() -> frozenset[tuple[str, str]]:
    schemas = import_onnxruntime().capi._pybind_state.get_all_operator_schema()
    return frozenset((schema.domain, schema.name) for schema in schemas)
