"""The data and schedule of `autoparallel train`. Its arguments are validated before any worker starts."""

import hashlib
import math
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.npz import flatten_value, read_npz
from autoparallel.formats.training import TrainingSpec
from autoparallel.training import checkpoints
from autoparallel.training.batches import BatchSplitter, Feed
from autoparallel.training.coefficients import check_non_negative
from autoparallel.training.export_target import ExportTargets
from autoparallel.training.run_state import RunSettings, RunState
from autoparallel.training.sampler import DataPosition, Sampler
from autoparallel.training.trainer import Trainer, read_training_manifest
from autoparallel.training.validation import split_validation_data


class TrainingRun:
    """Feeds a `Trainer` from the .npz file `data`.

    The other paths are the command's options. `require_files` requires every rank's files to be in `directory`.
    """

    def __init__(
        self,
        directory: Path,
        settings: RunSettings,
        data: Path,
        eval_data: Path | None,
        checkpoint: Path | None,
        export: Path | None,
        require_files: bool,
    ) -> None:
        manifest, training = read_training_manifest(directory, require_files)
        check_non_negative("--learning-rate", settings.learning_rate)
        self._settings, self._batches = settings, BatchSplitter(manifest, training)
        self._data = self._batches.convert_feed(read_npz(data, manifest.containers))
        self._data_digest, row_count = _compute_digest(self._data), self._batches.count_rows(self._data)
        seed = settings.seed if settings.shuffle else None
        self._sampler = Sampler(row_count, settings.batch_size or row_count, seed)
        if settings.batch_size:
            self._check_batch_size(settings.batch_size, training)
        self._check_batches()
        self._eval_data = None if eval_data is None else read_npz(eval_data, manifest.containers)
        self._check_eval_data()
        if export:
            ExportTargets(directory, manifest).check_target(export)
        if checkpoint:
            checkpoints.check_checkpoint_directory(checkpoint)
            store = checkpoints.CheckpointStore(manifest, training)
            steps = store.read_header(checkpoint).steps if checkpoints.has_checkpoint(checkpoint) else 0
            if steps > settings.steps:
                raise InputError(f"--steps includes the {steps} steps of {checkpoint}, but is {settings.steps}.")
        self._position = self._sampler.find_position(0)

    def resume(self, trainer: Trainer) -> None:
        """Continue at the data position of the checkpoint that `trainer` has loaded, and warn about changes."""
        state, settings = trainer.run_state, self._settings
        if state is None:
            self._position = self._sampler.find_position(trainer.steps)
            if trainer.steps and settings.batch_size:
                warnings.warn(
                    f"The checkpoint records no data position, so training continues at row {self._position.offset}, "
                    f"as after {trainer.steps} steps with --batch-size {settings.batch_size}.",
                    stacklevel=1,
                )
            return
        previous, current = (
            {f"--{name.replace('_', '-')}": value for name, value in asdict(run_settings).items()}
            for run_settings in (state.settings, settings)
        )
        if settings.schedule == "constant":  # --steps then has no effect on the rate
            del current["--steps"]
        checkpoints.warn_about_changed_settings(previous, current)
        if state.data_digest == self._data_digest:
            self._position = state.position
        else:
            warnings.warn("--data differs from the checkpoint's, so training starts at its first row.", stacklevel=1)

    def run_step(self, trainer: Trainer) -> float:
        """Train on the next batch, and return its loss."""
        batch, next_position = self._take_batch(self._position)
        loss = trainer.step(batch, self._settings.compute_learning_rate(trainer.steps))
        self._position = next_position
        trainer.run_state = RunState(self._settings, self._data_digest, next_position)
        return loss

    def evaluate(self, trainer: Trainer) -> float | None:
        """Return the loss of all validation data, or None if there is none."""
        return None if self._eval_data is None else trainer.evaluate(self._eval_data, self._settings.batch_size)

    def _take_batch(self, position: DataPosition) -> tuple[Feed, DataPosition]:
        if self._settings.batch_size is None:
            return self._data, position
        rows, next_position = self._sampler.take_rows(position)
        return self._batches.take_rows(self._data, rows), next_position

    def _check_batch_size(self, batch_size: int, training: TrainingSpec) -> None:
        loss_input, row_count = training.loss.added_input, self._sampler.row_count
        if not training.rows or (loss_input and loss_input not in training.rows):
            reason = f"No dim of '{loss_input}' is the batch" if training.rows else "The model's inputs have no batch"
            raise InputError(f"{reason}, so every step takes all of the data.\nOmit --batch-size.")
        if batch_size > row_count:
            raise InputError(f"--batch-size is {batch_size}, but the data has only {row_count} rows.")
        for name, value in self._data.items():
            if name not in training.rows and batch_size < row_count and getattr(value, "shape", ())[:1] == (row_count,):
                message = f"The model does not declare '{name}' with the batch, so every step takes all its rows."
                warnings.warn(message, stacklevel=1)

    def _check_batches(self) -> None:
        """Check the first epoch. An invalid batch would end the run, and again each time it is resumed."""
        sampler = self._sampler
        for step_index in range(min(max(self._settings.steps, 1), math.ceil(sampler.row_count / sampler.batch_size))):
            position = sampler.find_position(step_index)
            try:
                self._batches.split(self._take_batch(position)[0])
            except InputError as error:
                if not step_index:
                    raise
                rows = "" if self._settings.shuffle else f", from row {position.offset} on,"
                raise InputError(f"The batch of step {step_index + 1}{rows} is invalid:\n{error}") from None

    def _check_eval_data(self) -> None:
        if self._eval_data is None:
            return
        try:
            for _ in split_validation_data(self._batches, self._eval_data, self._settings.batch_size):
                continue
        except InputError as error:
            raise InputError(f"--eval-data is invalid:\n{error}") from None


def _compute_digest(data: Feed) -> str:
    digest = hashlib.sha256()
    for name, array in (entry for key in sorted(data) for entry in flatten_value(key, data[key])):
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
