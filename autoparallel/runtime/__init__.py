"""Runs an output directory: one worker process per rank, in which ONNX Runtime computes and a backend communicates.

Other packages import only the names below. They load on first use, so a worker and a client each load only their side.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoparallel.runtime.collectives.backends import BACKENDS
    from autoparallel.runtime.collectives.group import ProcessGroup
    from autoparallel.runtime.executor.executor import Executor
    from autoparallel.runtime.executor.jobs import ControlJob, JobContext, RankGroup, TensorHandle, list_replicas
    from autoparallel.runtime.protocol import messages
    from autoparallel.runtime.session.in_process import load_unsplit_model, run_in_process, run_ranks_in_process
    from autoparallel.runtime.session.session import Session
    from autoparallel.runtime.session.state import State
    from autoparallel.runtime.settings import DEFAULT_TIMEOUT, EXECUTORS, Settings

__all__ = [
    "BACKENDS",
    "DEFAULT_TIMEOUT",
    "EXECUTORS",
    "ControlJob",
    "Executor",
    "JobContext",
    "ProcessGroup",
    "RankGroup",
    "Session",
    "Settings",
    "State",
    "TensorHandle",
    "list_replicas",
    "load_unsplit_model",
    "messages",
    "run_in_process",
    "run_ranks_in_process",
]
_MODULES = {
    "Executor": "executor.executor",
    **dict.fromkeys(["ControlJob", "JobContext", "RankGroup", "TensorHandle", "list_replicas"], "executor.jobs"),
    "messages": "protocol.messages",
    "Session": "session.session",
    "State": "session.state",
    "ProcessGroup": "collectives.group",
    **dict.fromkeys(["Settings", "DEFAULT_TIMEOUT", "EXECUTORS"], "settings"),
    "BACKENDS": "collectives.backends",
    **dict.fromkeys(["run_in_process", "run_ranks_in_process", "load_unsplit_model"], "session.in_process"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_MODULES[name]}")
    return module if name == "messages" else getattr(module, name)
