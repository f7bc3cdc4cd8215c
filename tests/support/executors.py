"""Runs rank programs on either executor. The native one needs a process for each rank, so those are kept for reuse.

| kind | ranks |
| --- | --- |
| segments | threads of this process |
| native | the installed op library, on MPICH |
| openmpi | the same, on Open MPI |
| sanitized | a build under AddressSanitizer |
| nccl | that build, with the ops that call NCCL, against a mock |
"""

import atexit
import copy
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_io import ModelIO
from autoparallel.onnx_graph.rank_programs import read_programs
from autoparallel.runtime import run_in_process, run_ranks_in_process
from autoparallel.runtime.protocol.channel import Channel
from tests.support import builds
from tests.support.launching import build_launcher_command

_ENVIRONMENTS = {"sanitized": builds.build_sanitized, "nccl": builds.build_with_nccl_mock}
_BASE_ENVIRONMENT = {"UCX_TLS": "self,posix", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_TIMEOUT_SECONDS = 60
_TIMEOUT_AFTER_ERROR_SECONDS = 1
_jobs = {}


class _Job:
    def __init__(self, kind, size):
        command = build_launcher_command("openmpi" if kind == "openmpi" else "mpi", size)
        settings = {**_BASE_ENVIRONMENT, **_ENVIRONMENTS.get(kind, dict)()}
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{directory}/s")
            listener.listen(size)
            listener.settimeout(_TIMEOUT_SECONDS)
            command += ["env", *map("=".join, settings.items()), sys.executable]
            command += [Path(__file__).with_name("native_rank.py"), f"{directory}/s"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, start_new_session=True
            )
            channels = [Channel(listener.accept()[0]) for _ in range(size)]
        handshakes = {channel: channel.receive()[0] for channel in channels}
        self._channels = sorted(channels, key=lambda channel: handshakes[channel]["rank"])
        self._pids = [handshake["pid"] for handshake in handshakes.values()]

    def send_command(self, header, values):
        """Return the responses by rank. After an error, return only those that arrive promptly."""
        for channel, rank_values in zip(self._channels, values):
            channel.send(header, rank_values)
        responses, timeout = {}, _TIMEOUT_SECONDS
        while pending := {channel.socket: rank for rank, channel in enumerate(self._channels) if rank not in responses}:
            ready = select.select(list(pending), [], [], timeout)[0]
            if not ready:
                assert timeout == _TIMEOUT_AFTER_ERROR_SECONDS, f"the ranks {list(pending.values())} hang"
                break
            for rank in map(pending.get, ready):
                try:
                    responses[rank] = self._channels[rank].receive()
                except OSError:
                    self._log.seek(0)
                    raise AssertionError(f"rank {rank} has crashed:\n{self._log.read()}") from None
                timeout = _TIMEOUT_AFTER_ERROR_SECONDS if "error" in responses[rank][0] else timeout
        return responses

    def end(self):
        for pid in self._pids:
            if Path(f"/proc/{pid}").exists():
                os.kill(pid, signal.SIGKILL)
        self._process.kill()  # a launcher would linger for seconds
        self._process.wait()


@atexit.register
def end_jobs():
    while _jobs:
        _jobs.popitem()[1].end()


def run_natively(kind, programs, feeds, mesh=None, directory=None):
    """Return each rank's response header and results. A program that the op library does not support is an error."""
    size = len(programs)
    job = _jobs.pop((kind, size), None) or _Job(kind, size)
    header = {"backend": "nccl" if kind == "nccl" else "mpi", "mesh": mesh or f"x={size}", "folder": directory}
    stored = ([np.frombuffer(program.SerializeToString(), np.uint8) for program in pair] for pair in programs)
    is_reusable = False
    try:
        responses = job.send_command(
            header, [{"programs": pair, "feeds": rank_values} for pair, rank_values in zip(stored, feeds)]
        )
        headers = [header for header, _ in responses.values()]
        is_reusable = (
            len(headers) == size
            and not any(n["open_tasks"] for n in headers)
            and not sum(n["unmatched"] for n in headers)
        )
    finally:
        if is_reusable:
            _jobs[kind, size] = job
        else:
            job.end()
    if errors := [header["error"] for header in headers if "error" in header]:
        is_input_error = any(header.get("is_input_error") for header in headers)
        raise (InputError if is_input_error else AutoParallelError)("\n".join(errors))
    return [(responses[rank][0], copy.deepcopy(responses[rank][1])) for rank in range(size)]


def get_running_job(kind, size):
    """Return the reusable job, or None if a failure left messages in flight."""
    return _jobs.get((kind, size))


def run_programs(kind, programs, feeds, mesh=None):
    """Like `run_ranks_in_process`, on the executor `kind`."""
    if kind == "segments":
        return run_ranks_in_process(programs, feeds)
    return [results for _, results in run_natively(kind, programs, feeds, mesh)]


def run_output_directory(kind, directory, feeds):
    """Like `run_in_process`, on the executor `kind`."""
    if kind == "segments":
        return run_in_process(directory, feeds)
    manifest = Manifest.read(directory)
    model_io = ModelIO(manifest)
    request = model_io.split(feeds, None)
    programs = [read_programs(Path(directory), rank) for rank in range(manifest.mesh.size)]
    responses = run_natively(kind, programs, request.feeds, str(manifest.mesh), str(directory))
    return dict(zip(request.outputs, model_io.join(request, [results for _, results in responses])))
