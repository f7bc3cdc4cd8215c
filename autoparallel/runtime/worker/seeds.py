"""Gives each unseeded random op an independent seed.

ONNX Runtime would seed it with its index in the session plus one number per process. Two segments of a rank, or two
ranks on threads, would then generate the same numbers.
"""

import secrets
from functools import lru_cache

from onnx import GraphProto, NodeProto, defs, helper

from autoparallel.onnx_graph.traversal import walk_nodes

_SEED_BITS = 24  # the most that a float32 attribute represents exactly


def is_random_op(node: NodeProto) -> bool:
    """Return True if `node` is a standard op with a `seed` attribute in its schema."""
    return not node.domain and _has_seed_attribute(node.op_type)


@lru_cache(1024)
def _has_seed_attribute(op_type: str) -> bool:
    return defs.has(op_type) and "seed" in defs.get_schema(op_type).attributes


def assign_seeds(graph: GraphProto) -> None:
    for node in walk_nodes(graph):
        if not is_random_op(node) or any(attribute.name == "seed" for attribute in node.attribute):
            continue
        seed = secrets.randbits(_SEED_BITS)
        if node.op_type != "Dropout":
            node.attribute.append(helper.make_attribute("seed", float(seed)))
        elif len(node.input) == 3:  # without `training_mode` it is deterministic, and in opset 11 has no seed
            node.attribute.append(helper.make_attribute("seed", seed))
