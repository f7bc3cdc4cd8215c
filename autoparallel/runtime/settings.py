"""The user's settings for all workers of a session."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autoparallel.errors import InputError
from autoparallel.formats import FilePath

EXECUTORS = ("native", "segments")
DEFAULT_TIMEOUT = 1800.0
DEFAULT_QUEUE_SIZE = 1024
STOP_SIGNALS = ("SIGTERM", "SIGHUP")
"""What a batch scheduler or a service manager sends to every process of a job. Windows has no SIGHUP."""
_MAX_TIMEOUT = 1e6  # a longer timeout, in milliseconds, does not fit a C int
_GRAPH_CAPTURE_OPTIONS = (
    "enable_cuda_graph",
    "trt_cuda_graph_enable",
    "nv_cuda_graph_enable",
    "enable_hip_graph",
    "enable_graph_capture",
    "enableGraphCapture",
)


@dataclass(frozen=True)
class Settings:
    """Worker settings. They are sent as JSON, and their paths must be valid on every host."""

    threads: int | None
    backend: str
    executor: str | None  # None selects the native executor if it supports the program
    custom_ops: Sequence[str]
    providers: Sequence[tuple[str, Mapping[str, str]]]  # names and options; a worker uses the first available one
    timeout: float | None
    pin: bool
    files_checked: bool = False  # by the client; if False, each worker verifies its files on its host
    session_attributes: Mapping[str, int] = field(default_factory=dict)  # attributes of ONNX Runtime's SessionOptions
    config_entries: Mapping[str, str] = field(default_factory=dict)  # config entries of SessionOptions
    ignores_stop_signals: bool = False  # workers and launcher ignore `STOP_SIGNALS` and exit with the client

    def __post_init__(self) -> None:
        for _, options in self.providers:
            check_no_graph_capture(options)

    @property
    def load_timeout(self) -> float | None:
        """The timeout for loading a model, which may take far longer than a step."""
        return self.timeout and max(self.timeout, DEFAULT_TIMEOUT)

    @classmethod
    def from_arguments(
        cls,
        *,
        threads: int | None,
        backend: str,
        executor: str | None,
        custom_ops: Sequence[FilePath],
        provider: str | None,
        provider_options: Mapping[str, object] | None,
        timeout: float | None,
        pin: bool,
    ) -> Settings:
        """Validate the arguments of `Session`, and return them as settings. Raise InputError for an invalid one."""
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, got {threads}.")
        if timeout is not None and (math.isnan(timeout) or timeout <= 0):
            raise InputError(f"timeout must be greater than 0 seconds, got {timeout}.")
        for library in custom_ops:
            if not Path(library).is_file():
                raise InputError(f"The custom-op library {library} does not exist.")
        if not isinstance(provider_options, Mapping | None):
            raise InputError(f"provider_options must be a dict of option names and values, got {provider_options!r}.")
        return cls(
            threads=threads and int(threads),
            backend=backend,
            executor=_resolve_executor(backend, executor),
            custom_ops=[str(Path(library).absolute()) for library in custom_ops],
            providers=[(resolve_provider(backend, provider), stringify_options(provider_options))],
            timeout=None if timeout is None or timeout > _MAX_TIMEOUT else float(timeout),
            pin=pin,
        )


def check_no_graph_capture(options: Mapping[str, str]) -> None:
    """Raise InputError if `options`, which are provider options or session config entries, enable graph capture."""
    for key, value in options.items():
        name = key.rpartition(".")[2]  # a config entry has the form ep.PROVIDER.OPTION
        if name in _GRAPH_CAPTURE_OPTIONS and value.lower() not in ("0", "false"):
            raise InputError(
                f"Graph capture is not supported, got {key}={value}: a captured graph replays fixed buffers and "
                f"shapes, and a rank binds new ones at each step.\nRemove {key}, or set it to 0."
            )


def stringify_options(options: Mapping[str, object] | None) -> dict[str, str]:
    return {str(key): str(value) for key, value in (options or {}).items()}


def resolve_provider(backend: str, provider: FilePath | None) -> str:
    """Return the name or absolute library path of `provider`. None selects the default provider of `backend`."""
    if provider is None:
        return "cuda" if backend == "nccl" else "cpu"
    if not isinstance(provider, str | os.PathLike):
        raise InputError(f"provider must be one name, such as 'cuda', or a library path, got {provider!r}.")
    if isinstance(provider, str) and re.fullmatch(r"[\w\s-]*", provider):
        return provider
    if not os.path.isfile(provider):
        raise InputError(f"The provider's library {provider} does not exist.")
    return os.path.abspath(provider)


def _resolve_executor(backend: str, executor: str | None) -> str | None:
    if executor is not None and executor not in EXECUTORS:
        raise InputError(f"There is no executor {executor!r}. Choose from: {', '.join(EXECUTORS)}.")
    required = {"gloo": "segments", "nccl": "native"}.get(backend)
    if required is not None and executor not in (None, required):
        raise InputError(f"The backend {backend} works only with the executor {required}.\nOmit `executor`.")
    return executor or required
