"""A worker for `executors.py`, which loads and runs one program after another on the native executor."""

import ctypes
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import onnx

from autoparallel.errors import InputError
from autoparallel.native import find_library
from autoparallel.native.support import NcclPolicy, get_unsupported_reason
from autoparallel.runtime import ProcessGroup
from autoparallel.runtime.error_formatting import build_rank_error
from autoparallel.runtime.protocol.channel import Channel
from autoparallel.runtime.worker.model_runner import ModelRunner, NativeConfig
from autoparallel.runtime.worker.native.library import OpLibrary
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.sharding import ProcessMesh


class SessionFactoryWithoutArena(OrtSessionFactory):
    """Disables the arena, inside which the sanitizer cannot detect an invalid access."""

    def build_options(self):
        options = super().build_options()
        options.enable_cpu_mem_arena = False
        return options


def get_nccl_call_count(header):
    return (
        ctypes.c_long.in_dll(ctypes.CDLL("libnccl.so.2"), "mock_call_count").value if header["backend"] == "nccl" else 0
    )


def run_program(header, values):
    main, startup = (onnx.load_from_string(stored.tobytes()) for stored in values["programs"])
    native = NativeConfig(library, NcclPolicy.from_backend(header["backend"], ProcessMesh(header["mesh"]), world.rank))
    assert not get_unsupported_reason(main), get_unsupported_reason(main)
    runner = ModelRunner(
        main, startup, world, SessionFactoryWithoutArena(header["folder"] and Path(header["folder"])), None, native
    )
    calls = get_nccl_call_count(header)
    results = runner.run(values["feeds"], runner.outputs)
    response = {"nccl_calls": get_nccl_call_count(header) - calls}
    return response, {name: results[name] for name in runner.outputs}


world, library = ProcessGroup.join("mpi"), OpLibrary(find_library())
channel = Channel(socket.socket(socket.AF_UNIX))
channel.socket.connect(sys.argv[1])
channel.send({"rank": world.rank, "pid": os.getpid()})
with suppress(OSError):
    while request := channel.receive():
        try:
            response, results = run_program(*request)
        except Exception as error:
            failure = build_rank_error(world.rank, error)
            response, results = {"error": str(failure), "is_input_error": isinstance(failure, InputError)}, {}
        channel.send(
            response | {"open_tasks": library.status.open_tasks, "unmatched": library.status.unmatched}, results
        )
