"""Partitions any ONNX model over a mesh of devices, and runs, serves or trains it there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoparallel.compiler import Parts, Pass, PassManager, new_pass, partition, register_pass
    from autoparallel.completion import DistContext
    from autoparallel.errors import AutoParallelError
    from autoparallel.generation import Completion, Engine, SamplingParams
    from autoparallel.integrations import from_pretrained
    from autoparallel.ir import UNKNOWN_SIZE, Block, Program, TensorInfo, Unknown, communicates, load
    from autoparallel.partitioner import DistOpContext, Partitioner, register_dist_op
    from autoparallel.planner import complete
    from autoparallel.rules import OperatorDistAttr, SPMDRule, get_spmd_rule, register_spmd_rule, signature
    from autoparallel.runtime import ProcessGroup, Session
    from autoparallel.sharding import DistTensorSpec, ProcessMesh, TensorDistAttr
    from autoparallel.training import Trainer
    from autoparallel.verification import verify

# Names are imported on first use, so that a rank never loads the compiler and `--help` loads nothing.
_MODULES = {
    "compiler": "Parts Pass PassManager new_pass partition register_pass",
    "completion": "DistContext",
    "errors": "AutoParallelError",
    "generation": "Completion Engine SamplingParams",
    "ir": "UNKNOWN_SIZE Block Program TensorInfo Unknown communicates load",
    "partitioner": "DistOpContext Partitioner register_dist_op",
    "planner": "complete",
    "integrations": "from_pretrained",
    "rules": "OperatorDistAttr SPMDRule get_spmd_rule register_spmd_rule signature",
    "runtime": "ProcessGroup Session",
    "sharding": "DistTensorSpec ProcessMesh TensorDistAttr",
    "training": "Trainer",
    "verification": "verify",
}

__all__ = [
    "UNKNOWN_SIZE",
    "AutoParallelError",
    "Block",
    "Completion",
    "DistContext",
    "DistOpContext",
    "DistTensorSpec",
    "Engine",
    "OperatorDistAttr",
    "Partitioner",
    "Parts",
    "Pass",
    "PassManager",
    "ProcessGroup",
    "ProcessMesh",
    "Program",
    "SPMDRule",
    "SamplingParams",
    "Session",
    "TensorDistAttr",
    "TensorInfo",
    "Trainer",
    "Unknown",
    "communicates",
    "complete",
    "from_pretrained",
    "get_spmd_rule",
    "load",
    "new_pass",
    "partition",
    "register_dist_op",
    "register_pass",
    "register_spmd_rule",
    "signature",
    "verify",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
