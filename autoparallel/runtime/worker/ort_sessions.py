"""Creates ONNX Runtime sessions with the options that all sessions of a rank share."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import onnx
import onnxruntime as ort

from autoparallel.errors import AutoParallelError
from autoparallel.runtime.worker.providers import Provider
from autoparallel.runtime.worker.seeds import assign_seeds

_FATAL_ONLY = 4  # errors arrive as exceptions, and must be shown once
_WARNINGS = 2
_PROBE = '<ir_version: 7, opset_import: ["": 13]> probe (float[1] x) => (float[1] y) { y = Neg(x) }'
_COLOR_CODES = re.compile(r"\x1b\[[0-9;]*m")
_UNSOUND_OPTIMIZERS = ["EliminateDropout"]  # it ignores `training_mode`, except at the start or the end of a graph
_SLOW_CPU_OPTIMIZERS = ["SkipLayerNormFusion"]


@dataclass(frozen=True)
class OrtSessionFactory:
    """Session settings. The defaults change no process-wide state, so they suit ranks on threads."""

    data_directory: Path | None = None  # the directory of the external data
    custom_ops: tuple[str, ...] = ()
    provider: Provider = field(default_factory=Provider)
    owns_process: bool = False
    reuses_buffers: bool = True  # keep a dead value's buffer for a later value of the same shape
    preserves_graph: bool = False  # disable graph optimizations, reordering and weight prepacking
    session_attributes: Mapping[str, int] = field(default_factory=dict)  # the user's attributes of the session options
    config_entries: Mapping[str, str] = field(default_factory=dict)  # the user's session config entries

    def configure_process(self, threads: int) -> OrtSessionFactory:
        """Share one thread pool among all sessions, and one arena among CPU sessions. Call once, before any session."""
        ort.set_global_thread_pool_sizes(threads, 1)
        ort.set_default_logger_severity(_FATAL_ONLY)
        memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
        return replace(self, owns_process=True)

    def select_provider(self, provider: Provider) -> OrtSessionFactory:
        """Return a factory for `provider` after probing it: ONNX Runtime would fall back, and only log the reason."""
        factory = replace(self, provider=provider)
        if provider.is_cpu:
            return factory
        options, error_text = factory.build_options(), ""
        options.log_severity_level = _WARNINGS
        with _capture_log() as log:
            try:  # its errors have no common base
                if provider.name in factory.create_session(onnx.parser.parse_model(_PROBE), options).get_providers():
                    return factory
            except Exception as error:
                error_text = str(error)
            log.seek(0)
            reason = _COLOR_CODES.sub("", log.read() + error_text).strip()
        raise AutoParallelError(f"{provider.name} is installed but does not start.\n{reason}")

    def select_cpu(self) -> OrtSessionFactory:
        return replace(self, provider=Provider())

    def build_options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # A memory pattern is cached for every input shape, and a growing KV cache never repeats a shape.
        options.enable_mem_pattern = False
        options.enable_mem_reuse = self.reuses_buffers
        # Sessions on a device cannot share the process's arena, and a private one would keep each segment's peak.
        options.enable_cpu_mem_arena = self.provider.is_cpu
        if self.preserves_graph:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # ties are broken by node order
            options.add_session_config_entry("session.disable_prepacking", "1")
        for name, number in self.session_attributes.items():
            setattr(options, name, type(getattr(options, name))(number))
        for key, value in self.config_entries.items():
            options.add_session_config_entry(key, value)
        if self.owns_process:
            options.use_per_session_threads = False
            # With "1", the session also takes the shared device allocator of a plug-in, which is not ordered with the
            # session's command queue: WebGPU's zeroes a recycled buffer before the queued kernels have read it.
            options.add_session_config_entry("session.use_env_allocators", "1" if self.provider.is_cpu else "0")
            # An arena would never release the weights that prepacking replaces.
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        else:
            options.intra_op_num_threads = 1
        if self.data_directory is not None:
            directory = str(self.data_directory)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", directory)
        for library in self.custom_ops:
            options.register_custom_ops_library(library)
        return options

    def create_session(self, model: onnx.ModelProto, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
        assign_seeds(model.graph)
        disabled = _UNSOUND_OPTIMIZERS + _SLOW_CPU_OPTIMIZERS if self.provider.is_cpu else _UNSOUND_OPTIMIZERS
        options = options or self.build_options()
        return self.provider.create_session(model.SerializeToString(), options, disabled_optimizers=disabled)


@contextmanager
def _capture_log() -> Iterator[IO[str]]:
    """Redirect standard error, to which ONNX Runtime writes its log, into a temporary file."""
    with TemporaryFile("w+", errors="replace") as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        ort.set_default_logger_severity(_WARNINGS)
        try:
            yield log
        finally:
            ort.set_default_logger_severity(_FATAL_ONLY)
            os.dup2(standard_error, 2)
            os.close(standard_error)
