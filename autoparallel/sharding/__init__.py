"""Meshes, tensor layouts and the reshard paths between layouts. This package does not depend on ONNX."""

from autoparallel.sharding.annotation import Annotation
from autoparallel.sharding.attr import REDUCTIONS, Array, TensorDistAttr, assemble_shards, get_identity_element
from autoparallel.sharding.factors import DimLayout, Factor
from autoparallel.sharding.mesh import ProcessMesh
from autoparallel.sharding.reshard import ReshardOp, find_reshard_path, get_reshard_cost
from autoparallel.sharding.sizes import Expr, Shape, Size, parse_size
from autoparallel.sharding.spec import DistTensorSpec

__all__ = [
    "REDUCTIONS",
    "Annotation",
    "Array",
    "DimLayout",
    "DistTensorSpec",
    "Expr",
    "Factor",
    "ProcessMesh",
    "ReshardOp",
    "Shape",
    "Size",
    "TensorDistAttr",
    "assemble_shards",
    "find_reshard_path",
    "get_identity_element",
    "get_reshard_cost",
    "parse_size",
]
