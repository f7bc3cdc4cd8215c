"""Finds the constants of a program: its initializers, and the nodes that depend only on them.

Constants are never passed between segments. Each segment gets a copy of those that it consumes, so that
ONNX Runtime folds, fuses and prepacks them as it would in the unsplit model.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto, helper

from autoparallel.formats.communication import DOMAIN
from autoparallel.onnx_graph.traversal import get_subgraphs, walk_graphs, walk_nodes
from autoparallel.runtime.worker.seeds import is_random_op

# These read a weight from its mapped file, and make no packed copy of it.
_LOOKUP_OPS = frozenset({"Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Shape", "Size"})
_MIN_WEIGHT_ELEMENTS = 1 << 14


class ConstantTable:
    """The constants of all blocks. One table suffices, because names are unique in a rank program."""

    def __init__(self, graph: GraphProto) -> None:
        self.tensors: dict[str, TensorProto] = {}
        self._nodes: list[NodeProto] = []
        self._producer: dict[str, int] = {}
        self._weights: dict[str, frozenset[str]] = {}  # for every constant, the large tensors that it is computed from
        self._kernel_counts: Counter[str] = Counter()
        self._use_counts = Counter(name for node in walk_nodes(graph) for name in node.input)
        for block in walk_graphs(graph):
            for tensor in block.initializer:
                self._add_tensor(tensor.name, tensor)
            for sparse in block.sparse_initializer:
                self._add_node(helper.make_node("Constant", [], [sparse.values.name], sparse_value=sparse))
            for node in block.node:
                self._add_node(node)

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def get_dependencies(self, names: Iterable[str]) -> tuple[list[str], list[NodeProto]]:
        """Return the names of the tensors, and the nodes in topological order, that compute the constants `names`."""
        tensors: dict[str, None] = {}
        nodes: set[int] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self.tensors:
                tensors[name] = None
            elif (index := self._producer[name]) not in nodes:
                nodes.add(index)
                pending += filter(None, self._nodes[index].input)
        return list(tensors), [self._nodes[index] for index in sorted(nodes)]

    def is_shared_weight(self, name: str) -> bool:
        """Return True if several kernels would each keep a packed copy of the tensor `name`."""
        return self._kernel_counts[name] > 1

    def find_unfusable_weights(self, nodes: Sequence[NodeProto]) -> list[str]:
        """Return the quantized weights that must not be fused with a MatMul or Gemm in `nodes`.

        ONNX Runtime fuses a DequantizeLinear and its MatMul into MatMulNBits, which rounds activations to 8 bits,
        unless the weight or its scale has another consumer. A segment cannot see the consumers in other segments.
        """
        dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
        weights = []
        for node in (node for node in nodes if node.op_type in ("MatMul", "Gemm")):
            if node.input[0] not in dequantized and node.input[1] in self._producer:
                source = self._nodes[self._producer[node.input[1]]]
                is_shared = any(self._use_counts[name] > 1 for name in (*source.input[:2], *source.output))
                if source.op_type == "DequantizeLinear" and is_shared and source.input[0] in self.tensors:
                    weights.append(source.input[0])
        return list(dict.fromkeys(weights))

    def _add_tensor(self, name: str, tensor: TensorProto) -> None:
        self.tensors[name] = tensor
        self._weights[name] = frozenset([name] if math.prod(tensor.dims) >= _MIN_WEIGHT_ELEMENTS else [])

    def _add_node(self, node: NodeProto) -> None:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._add_tensor(node.output[0], node.attribute[0].t)
            return
        inputs = [name for name in node.input if name]
        weights = frozenset(weight for name in inputs for weight in self._weights.get(name, ()))
        if node.op_type in _LOOKUP_OPS or node.domain == DOMAIN:
            weights = frozenset()
        if all(name in self for name in inputs) and _is_repeatable(node):
            for name in filter(None, node.output):
                self._producer[name] = len(self._nodes)
                self._weights[name] = weights
            self._nodes.append(node)
        else:
            self._kernel_counts.update(weights)


def _is_repeatable(node: NodeProto) -> bool:
    is_known_op = node.domain in ("", "ai.onnx") or (node.domain, node.op_type) == ("com.microsoft", "DequantizeLinear")
    return is_known_op and not is_random_op(node) and not get_subgraphs(node)
