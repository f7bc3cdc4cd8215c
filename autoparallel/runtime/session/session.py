"""Runs an output directory as `onnxruntime.InferenceSession` runs a model."""

import copy
import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self

from autoparallel.errors import InputError
from autoparallel.formats import FilePath, ties
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_io import check_is_mapping, normalize_names
from autoparallel.formats.padding import align_request
from autoparallel.formats.values import Value
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.executor.executor import Executor
from autoparallel.runtime.protocol.messages import Values
from autoparallel.runtime.session.inference_jobs import InferenceJob, SplitJob, split_to_fit
from autoparallel.runtime.session.initializer_probe import check_no_initializer_overrides
from autoparallel.runtime.session.model import Model
from autoparallel.runtime.session.ort_compat import InferenceSessionMixin
from autoparallel.runtime.session.run_options import build_termination_check
from autoparallel.runtime.session.session_options import apply_providers, apply_session_options, is_session_options
from autoparallel.runtime.session.state import State
from autoparallel.runtime.settings import DEFAULT_QUEUE_SIZE, DEFAULT_TIMEOUT, Settings


class Session(InferenceSessionMixin):
    """Runs a partitioned model, with one worker process per rank. Calls from several threads run concurrently.

    The workers run until the session is closed. If a failure ends them, the next call restarts them, provided that the
    output directory is unchanged. ONNX Runtime's `sess_options`, `providers` and `provider_options` are accepted as
    keywords, and in the positions that `onnxruntime.InferenceSession` gives them.

    Args:
        folder: The output directory of `partition`.
        threads: The number of compute threads of each rank. By default, the ranks of a host divide its cores.
        backend: The communication backend: "mpi", "gloo" or "nccl".
        custom_ops: The paths of ONNX Runtime custom-op libraries.
        executor: "native" or "segments". The default is "native", or "segments" with a warning if that cannot run.
        provider: The name of an execution provider, or a plug-in's library. The default is the CPU, or CUDA for NCCL.
        provider_options: The options of `provider`, or a list with the options of each of `providers`.
        timeout: The time limit of a step in seconds, or None for no limit.
        pin: Whether to pin each rank to its own cores, if there are enough.
        hostfile: An mpiexec host file that lists the hosts of the ranks. By default, they run on this host.
        launcher: A command that starts the ranks, such as `["srun", "-n", "4"]`.
        max_batch: The maximum number of rows in a step that merges queued requests of equal shape.
        max_queue: The number of pending requests at which `run_async` raises QueueFullError.
        sess_options: An `onnxruntime.SessionOptions`.
        providers: Execution providers in order of preference, as in ONNX Runtime.

    Attributes:
        executor: The `Executor` that runs this session's requests.

    Raises:
        InputError: If an argument is invalid, or the output directory is damaged.
        AutoParallelError: If the ranks cannot start or cannot load the model.
    """

    def __init__(
        self,
        folder: FilePath,
        threads: Any = None,
        backend: Any = "mpi",
        custom_ops: Any = (),
        *,
        executor: str | None = None,
        provider: str | None = None,
        provider_options: Any = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        pin: bool = True,
        hostfile: FilePath | None = None,
        launcher: Sequence[str] | ProcessGroup | None = None,
        max_batch: int = 1,
        max_queue: int = DEFAULT_QUEUE_SIZE,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        if is_session_options(threads):
            threads, sess_options = None, threads
        if not isinstance(backend, str):  # the arguments are in ONNX Runtime's positions
            backend, providers = "mpi", providers if backend is None else backend
            if not custom_ops or not all(isinstance(path, str | os.PathLike) for path in custom_ops):
                custom_ops, provider_options = (), custom_ops or provider_options
        _check_arguments(folder, hostfile, launcher, max_batch, max_queue)
        if providers and provider is not None:
            raise InputError("Give either provider or providers, not both.")
        settings = Settings.from_arguments(
            threads=threads,
            backend=backend,
            executor=executor,
            custom_ops=custom_ops,
            provider=provider,
            provider_options=None if providers else provider_options or None,
            timeout=timeout,
            pin=pin,
        )
        model = Model(Path(folder), Manifest.read(folder, require_files=hostfile is None and launcher is None))
        if providers:
            settings = apply_providers(settings, providers, provider_options)
        if sess_options is not None:
            settings = apply_session_options(settings, sess_options, model)
        self.executor = Executor(
            model.directory,
            model.manifest,
            settings,
            hostfile=hostfile,
            launcher=launcher,
            max_batch=max_batch,
            max_queue=max_queue,
        )
        self._session_options, self._providers = sess_options, self.executor.load_result.providers
        self._models = {model.fingerprint: model}  # shared with the sessions from `open`
        self._set_model(model, self.executor.load_result.warnings)

    @property
    def manifest(self) -> Manifest:
        """The manifest of the output directory."""
        return self._manifest

    @property
    def directory(self) -> Path:
        """The absolute path of the output directory."""
        return self._model.directory

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        run_options: Any = None,
        *,
        last_position: Collection[str] = (),
    ) -> list[Value]:
        """Run one request and wait for its outputs.

        A request that would exceed the plan's memory limit runs in parts if its rows are independent.

        Args:
            output_names: The outputs to return, or None for all. Only these are transferred from the ranks.
            input_feed: The global inputs, by name.
            run_options: An `onnxruntime.RunOptions`. Setting its `terminate` cancels the request.
            last_position: Outputs, such as logits, of which only `[..., -1:, :]` is transferred. If the model's
                attention takes row lengths, as GroupQueryAttention does, that is each row's last non-padding token.

        Returns:
            The global outputs, in the order of `output_names`.

        Raises:
            InputError: If an input or a name is invalid, or the session is closed.
            MemoryLimitError: If the request fits the memory limit neither whole nor in parts.
            AutoParallelError: If a rank fails, dies or exceeds the timeout.
        """
        outputs: list[Value] = self.executor.run(self._build_job(output_names, input_feed, last_position, run_options))
        return outputs

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        callback: Callable[[list[Value], Any, str], None] | None = None,
        user_data: Any = None,
        run_options: Any = None,
        *,
        last_position: Collection[str] = (),
    ) -> Future[list[Value]]:
        """Queue one request and return at once.

        Args:
            output_names: As in `run`.
            input_feed: As in `run`. The inputs are copied.
            callback: As in ONNX Runtime, called on another thread with the outputs, `user_data` and an error message.
            user_data: Passed to `callback`.
            run_options: As in `run`.
            last_position: As in `run`.

        Returns:
            A future of the outputs, which can be cancelled at any time.

        Raises:
            InputError: If an argument is invalid, or the session is closed.
            QueueFullError: If `max_queue` requests are pending.
        """
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function, got {type(callback).__name__}.")
        job = self._build_job(output_names, input_feed, last_position, run_options)
        job.copy_feeds()
        future: Future[list[Value]] = self.executor.submit(job)
        if callback is not None:
            future.add_done_callback(lambda done: _start_callback(done, callback, user_data))
        return future

    def tie(self, outputs_to_inputs: Mapping[str, str]) -> State:
        """Create a state in which outputs stay on the ranks and feed inputs of the next step.

        Args:
            outputs_to_inputs: The input that each output feeds. A `*` stands for the same text on both sides, as in
                `{"present.*": "past_key_values.*"}`.

        Returns:
            An empty `State`.

        Raises:
            InputError: If a name is unknown, or an output's type or layout differs from that of its input.
        """
        return State(self.executor, self._model, ties.resolve_ties(self._manifest, outputs_to_inputs))

    def open(self, folder: FilePath) -> Session:
        """Load another model on the same ranks.

        Args:
            folder: An output directory with the same number of ranks.

        Returns:
            A session that shares this one's workers. Closing either session closes both.

        Raises:
            InputError: If the directory is damaged, or has a different number of ranks.
        """
        model = Model(Path(folder), Manifest.read(folder, require_files=self.executor.settings.files_checked))
        if (size := model.manifest.mesh.size) != self.executor.world_size:
            raise InputError(f"{folder} has {size} ranks, but this session has {self.executor.world_size}.")
        if self._session_options is not None:
            check_no_initializer_overrides(self._session_options, model)
        is_loaded = model.fingerprint in self._models
        load_warnings = () if is_loaded else self.executor.load_model(model.directory, model.manifest).warnings
        session = copy.copy(self)
        session._set_model(self._models.setdefault(model.fingerprint, model), load_warnings)
        return session

    def close(self) -> None:
        """Wait for the accepted requests, and stop the ranks. In a signal handler during a call, fail the requests."""
        self.executor.close()

    def disable_memory_limit(self) -> None:
        """Run every later request in one step, whatever its predicted peak memory."""
        self._model.memory_limit = None

    def run_traced(self, input_feed: Mapping[str, Value]) -> None:
        """Run `input_feed` on all ranks, which record a timeline for the command `CollectTimelines`."""
        job = InferenceJob(self._model, input_feed, None)
        job.placements, job.is_traced = [self._model.full_placement], True
        self.executor.run(job)

    @staticmethod
    def check_request(directory: Path, manifest: Manifest, input_feed: Mapping[str, Value]) -> None:
        """Raise InputError if a session on `directory` with `manifest` would reject `input_feed`. No worker starts."""
        split_to_fit(InferenceJob(Model(directory, manifest), input_feed, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_job(
        self, outputs: Sequence[str] | None, feeds: Values, last_position: Collection[str], run_options: Any
    ) -> InferenceJob | SplitJob:
        check_is_mapping(feeds)
        aligned = align_request(self._manifest, feeds, normalize_names(last_position))
        unsplit_job = InferenceJob(self._model, aligned.feeds, outputs, aligned.last_position)
        job = split_to_fit(unsplit_job)
        if aligned.is_token is not None:
            job.postprocess = partial(aligned.restore_outputs, unsplit_job.request.outputs)
        job.check_termination = build_termination_check(run_options)
        if job is unsplit_job and job.row_count < self.executor.max_batch:
            unsplit_job.enable_merging()
        return job

    def _set_model(self, model: Model, load_warnings: Sequence[str]) -> None:
        self._model, self._manifest = model, model.manifest
        for message in load_warnings:
            warnings.warn(message, stacklevel=3)
        if self.executor.max_batch > 1 and (reason := model.manifest.concurrency.dependent_rows):
            warnings.warn(f"Requests are not merged, since {reason}.", stacklevel=3)


def _check_arguments(
    directory: FilePath, hostfile: FilePath | None, launcher: object, max_batch: int, max_queue: int
) -> None:
    if isinstance(directory, bytes) or Path(directory).is_file():
        raise InputError("A session runs a split model.\nGive the directory that `autoparallel partition` wrote.")
    if hostfile is not None and launcher is not None:
        raise InputError("Give either hostfile or launcher, not both.")
    if launcher is not None and (isinstance(launcher, str) or not launcher):
        raise InputError(f"launcher must be a list of arguments, such as ['srun', '-n', '4'], got {launcher!r}.")
    for name, value in (("max_batch", max_batch), ("max_queue", max_queue)):
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{name} must be an integer of at least 1, got {value!r}.")


def _start_callback(future: Future[list[Value]], callback: Callable[..., None], user_data: Any) -> None:
    """Call `callback` on a new thread, where it may run the next step and delays no other request."""
    error = "The request was cancelled." if future.cancelled() else future.exception()
    outputs, message = (future.result(), "") if error is None else ([], str(error) or repr(error))
    # It would otherwise inherit the driver thread's daemon flag, and be killed when the program exits.
    threading.Thread(target=callback, args=(outputs, user_data, message), daemon=False).start()
