"""The `Trainer`, which runs training steps on an executor."""

import math
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats import FilePath
from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.training import TrainingSpec
from autoparallel.formats.values import Value
from autoparallel.runtime import Executor, Settings
from autoparallel.training import checkpoints
from autoparallel.training.batches import BatchSplitter
from autoparallel.training.coefficients import Hyperparameters, check_non_negative
from autoparallel.training.divergence import DivergenceDetector, DivergenceReport, LossHistory
from autoparallel.training.remote_weights import RemoteWeights
from autoparallel.training.run_state import RunState
from autoparallel.training.signals import defer_signals
from autoparallel.training.source import StoredSource
from autoparallel.training.validation import split_validation_data


class Trainer:
    """Trains a model that `partition` wrote with `train`, with one worker process per rank, which stores the weights.

    Ctrl-C takes effect when the current call has returned. A second Ctrl-C kills the workers at once.

    Args:
        folder: The output directory of `partition`.
        checkpoint: A checkpoint directory. It is locked against other trainers, and loaded if it has a checkpoint.
        weight_decay: The default is 0.01 for AdamW and 0 for SGD.
        clip_norm: If given, each gradient is scaled down to at most this global norm.
        betas: The decay rates of AdamW's moments. The default is (0.9, 0.999).
        threads: As in `Session`.
        backend: As in `Session`.
        executor: As in `Session`.
        custom_ops: As in `Session`.
        provider: As in `Session`.
        provider_options: As in `Session`.
        timeout: The time limit of a step in seconds. By default there is none.
        pin: As in `Session`.
        hostfile: As in `Session`.

    Raises:
        InputError: If an argument is invalid, the directory has no training step, or `checkpoint` cannot be used.
    """

    def __init__(
        self,
        folder: FilePath,
        *,
        checkpoint: FilePath | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        betas: tuple[float, float] | None = None,
        threads: int | None = None,
        backend: str = "mpi",
        executor: str | None = None,
        custom_ops: Sequence[FilePath] = (),
        provider: str | None = None,
        provider_options: Mapping[str, object] | None = None,
        timeout: float | None = None,
        pin: bool = True,
        hostfile: FilePath | None = None,
    ) -> None:
        manifest, training = read_training_manifest(Path(folder), require_files=hostfile is None)
        self._hyperparameters = Hyperparameters.from_arguments(training.optimizer, weight_decay, clip_norm, betas)
        settings = Settings.from_arguments(
            threads=threads,
            backend=backend,
            executor=executor,
            custom_ops=custom_ops,
            provider=provider,
            provider_options=provider_options or None,
            timeout=timeout,
            pin=pin,
        )
        self._directory, self._manifest = Path(folder).absolute(), manifest
        self._source = StoredSource(Path(folder), manifest, training)
        self._batches = BatchSplitter(manifest, training)
        self._checkpoints = checkpoints.CheckpointStore(manifest, training)
        self._lock = threading.RLock()
        self.steps = 0
        """The number of completed steps, including those of a loaded checkpoint."""
        self.gradient_norm = math.nan
        """The global norm of the last step's gradient, before clipping."""
        self.run_state: RunState | None = None
        """The data position that `autoparallel train` stores in a checkpoint. A step resets it."""
        self._recorded_settings = {"loss": str(training.loss), **self._hyperparameters.to_json()}
        self._checkpoint = None if checkpoint is None else Path(checkpoint).resolve()
        self._directory_locks: dict[Path, ExitStack] = {}
        self._has_evaluated = False
        with ExitStack() as on_failure:
            on_failure.callback(self._unlock_directories)
            if checkpoint is not None:
                self._lock_directory(Path(checkpoint))
            settings = replace(settings, ignores_stop_signals=True)
            self.executor = Executor(self._directory, manifest, settings, hostfile=hostfile)
            on_failure.callback(self.close)
            self._weights = RemoteWeights(self.executor, manifest)
            self._load_initial_weights = partial(_load_initial_weights, self.executor, manifest, self._source)
            if checkpoint is not None and checkpoints.has_checkpoint(Path(checkpoint)):
                self.load(checkpoint)
            else:
                self._weights = self._load_initial_weights()
                self._divergence = DivergenceDetector(self._weights, self._load_initial_weights, LossHistory())
            for message in self.executor.load_result.warnings:
                warnings.warn(message, stacklevel=2)
            on_failure.pop_all()

    def step(self, feed: Mapping[str, Value], learning_rate: float) -> float:
        """Update the weights for one batch. A batch with no counted label only increments `steps`.

        Args:
            feed: The global inputs, including the labels or the target.
            learning_rate: The learning rate of this step.

        Returns:
            The loss before the update, or NaN if the batch has no counted label.

        Raises:
            InputError: If `feed` or `learning_rate` is invalid.
            AutoParallelError: If the loss or the gradient is not finite, or a rank fails. No weight is then changed.
        """
        check_non_negative("learning rate", learning_rate)
        batches = self._batches.split(feed)
        with self._critical_section():
            if not batches:
                self.steps, self.gradient_norm, self.run_state = self.steps + 1, 0.0, None
                return math.nan
            gradient = self._weights.compute_gradient(batches, self.steps)
            if not math.isfinite(gradient.loss + gradient.squared_norm):
                cause = "Its gradient is not finite" if math.isfinite(gradient.loss) else "It is not finite"
                raise AutoParallelError(
                    f"The loss of step {self.steps + 1} is {gradient.loss:g}. {cause}, so no weight was changed.\n"
                    "Check the data for NaN, or lower the learning rate."
                )
            norm = math.sqrt(gradient.squared_norm)
            coefficients = self._hyperparameters.compute_coefficients(self.steps + 1, float(learning_rate), norm)
            self._weights.update(gradient, coefficients)
            self.steps, self.gradient_norm, self.run_state = self.steps + 1, norm, None
            self._divergence.record_step(batches, self.steps - 1, gradient.loss)
        return gradient.loss

    def evaluate(self, feed: Mapping[str, Value], batch_size: int | None = None) -> float:
        """Run a forward pass, with dropout and batch normalization in inference mode. No state changes.

        Args:
            feed: The global inputs, as in `step`.
            batch_size: The number of rows to run at a time. By default, all rows run together.

        Returns:
            The loss of all rows.
        """
        self._check_directory_is_unchanged()
        loss = 0.0
        for batches, weight in split_validation_data(self._batches, feed, batch_size):
            with self._critical_section():
                loss += self._weights.evaluate(batches) * weight
        self._has_evaluated = True
        return loss

    def assess_weights(self) -> DivergenceReport:
        """Compare the loss of the current weights with the loss at the start of training."""
        with self._critical_section():
            return self._divergence.assess_weights()

    def save(self, folder: FilePath) -> None:
        """Write a checkpoint atomically: the trained weights, the optimizer's state and `steps`.

        Args:
            folder: The checkpoint directory. It stays locked against other trainers until `close`, or until a `save`
                to another directory.

        Raises:
            DivergenceError: If training has diverged. The last good checkpoint is kept.
        """
        with self._critical_section():
            assessment = self.assess_weights()
            self._lock_directory(Path(folder))
            progress = checkpoints.TrainingProgress(
                steps=self.steps, settings=self._recorded_settings, run=self.run_state
            )
            self._checkpoints.save(Path(folder), self._weights, progress, assessment)

    def load(self, folder: FilePath) -> None:
        """Resume from a checkpoint, and warn of changed settings. Ranks that have died are restarted.

        Args:
            folder: A checkpoint directory of the same model, saved on any mesh.

        Raises:
            InputError: If the checkpoint is missing, is damaged, or belongs to another model.
        """
        with self._critical_section():
            header = self._checkpoints.load(Path(folder), self._weights, self._source.get_initial_value)
            self.steps, self.run_state = header.steps, header.run
            self._divergence = DivergenceDetector(self._weights, self._load_initial_weights, header.history)
        checkpoints.warn_about_changed_settings(header.settings, self._recorded_settings)

    def export(self, path: FilePath) -> None:
        """Write the source model with the current weights. The source model itself is never replaced.

        Args:
            path: The ONNX file to write. A large model gets a `.data` file beside it. If the source was a directory
                with a config, a `path` that does not end in .onnx becomes such a directory.
        """
        with self._critical_section():
            self._source.export(Path(path), lambda weight: self._weights.read_tensor(weight, 0))

    def close(self) -> None:
        """Stop the ranks, which discards unsaved weights, and unlock the checkpoint directories."""
        self.executor.close()
        self._unlock_directories()

    def _check_directory_is_unchanged(self) -> None:
        """The first evaluation reads the frozen weights again, which must still be those of this partition."""
        if self._has_evaluated:
            return
        manifest, _ = read_training_manifest(self._directory, require_files=False)
        if compute_fingerprint(manifest) != compute_fingerprint(self._manifest):
            raise InputError(f"{self._directory} was overwritten by another partition after this trainer started.")

    def _lock_directory(self, directory: Path) -> None:
        """Hold the locks of `directory` and of the constructor's `checkpoint`, and no other."""
        key = directory.resolve()
        if key in self._directory_locks and not key.is_dir():  # it was deleted, with its lock file
            self._directory_locks.pop(key).close()
        if key not in self._directory_locks:
            self._directory_locks[key] = checkpoints.lock_checkpoint(directory)
        self._unlock_directories(key, self._checkpoint)

    def _unlock_directories(self, *retained: Path | None) -> None:
        for directory in [directory for directory in self._directory_locks if directory not in retained]:
            self._directory_locks.pop(directory).close()

    @contextmanager
    def _critical_section(self) -> Iterator[None]:
        """Hold the lock and defer Ctrl-C, since interrupting the workers would lose the weights."""
        is_main = threading.current_thread() is threading.main_thread()
        would_raise = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with self._lock, defer_signals([signal.SIGINT] if would_raise else []) as received:
            yield
        if received:
            raise KeyboardInterrupt

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load_initial_weights(executor: Executor, manifest: Manifest, source: StoredSource) -> RemoteWeights:
    weights, training = RemoteWeights(executor, manifest), manifest.training
    assert training is not None
    weights.reset((weight, 0, source.get_initial_value(weight)) for weight in training.weights)
    return weights


def read_training_manifest(directory: Path, require_files: bool) -> tuple[Manifest, TrainingSpec]:
    """Return the manifest and its training step. If `require_files`, also check that all files of all ranks exist."""
    manifest = Manifest.read(directory, require_files=require_files, allow_training=True)
    if manifest.training is None:
        raise InputError(f"{directory} holds no training step.\nPartition the model with --train LOSS.")
    return manifest, manifest.training
