"""Checkpoints: one .npz file of unsharded tensors under the source model's names, so that it loads on any mesh."""

import json
import math
import os
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from autoparallel.errors import InputError
from autoparallel.formats.atomic_write import create_temporary_directory, lock_directory, replace_file
from autoparallel.formats.json_decoding import Natural, decode_json
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.npz import write_arrays
from autoparallel.formats.training import SOURCE_DATA, SOURCE_FILE, TrainingSpec, WeightSpec
from autoparallel.formats.values import Array
from autoparallel.training.divergence import (
    DIVERGENCE_LIMIT,
    OVERWRITE_LIMIT,
    DivergenceError,
    DivergenceReport,
    LossHistory,
)
from autoparallel.training.remote_weights import RemoteWeights
from autoparallel.training.run_state import RunState

FILE_NAME = "checkpoint.npz"
FORMAT_VERSION = 2
LAST_GOOD, REGRESSED, DIVERGED = "checkpoint.last_good", "checkpoint.regressed", "checkpoint.diverged"
"""The subdirectories of a checkpoint directory that hold additional checkpoints."""
_LOCK_NAME = ".autoparallel-checkpoint-lock"
_HEADER = "header"


@dataclass(frozen=True)
class _VersionHeader:
    format_version: int


@dataclass(frozen=True, kw_only=True)
class TrainingProgress:
    """The state of a trainer, apart from its tensors. Format version 1 has only `steps`."""

    steps: Natural = 0
    settings: dict[str, str | float | list[float] | None] = field(default_factory=dict)  # of the loss and the optimizer
    run: RunState | None = None


@dataclass(frozen=True)
class CheckpointHeader(TrainingProgress):
    format_version: int
    model: str  # the sizes and checksums of the source's files
    optimizer: str
    moments: tuple[str, ...]
    weights: dict[str, tuple[Natural, ...]]
    adapter_scales: list[float] | None = None  # the distinct values of LoRA's alpha over its rank
    history: LossHistory = field(default_factory=LossHistory)


class CheckpointStore:
    """Writes and reads the checkpoints of the training step that `manifest` describes."""

    def __init__(self, manifest: Manifest, training: TrainingSpec) -> None:
        files = (manifest.files[name] for name in (SOURCE_FILE, SOURCE_DATA))
        model = "-".join(f"{file.bytes:x}-{file.crc32:08x}" for file in files)
        shapes, optimizer = {weight.name: weight.shape for weight in training.weights}, training.optimizer
        scales = sorted({adapter.scale for adapter in training.adapters})
        self._header = CheckpointHeader(FORMAT_VERSION, model, optimizer.name, optimizer.moments, shapes, scales)
        self._training = training

    def save(
        self, directory: Path, weights: RemoteWeights, progress: TrainingProgress, assessment: DivergenceReport
    ) -> None:
        """Write the checkpoint in `directory`, which the caller has locked. Only a compatible checkpoint is replaced.

        While the loss has regressed, the earlier checkpoint is retained in `LAST_GOOD`. If the weights have
        diverged, raise DivergenceError. A stored checkpoint that is worse than the initial weights then moves to
        `REGRESSED`, and the retained one is restored.
        """
        path, last_good = directory / FILE_NAME, directory / LAST_GOOD
        replaces_checkpoint = has_checkpoint(directory)
        is_stored_state_bad = replaces_checkpoint and self.read_header(directory).history.is_worse_than_initial
        history = assessment.history
        try:
            if assessment.growth > (OVERWRITE_LIMIT if replaces_checkpoint else DIVERGENCE_LIMIT):
                if is_stored_state_bad and has_checkpoint(last_good):
                    _remove_checkpoint(directory / REGRESSED)
                    _retain_checkpoint(path, directory / REGRESSED)
                    (last_good / FILE_NAME).replace(path.resolve())
                    _remove_checkpoint(last_good)
                raise self._save_diverged(directory, weights, progress, assessment)
            if assessment.has_regressed and replaces_checkpoint:
                _retain_checkpoint(path, last_good)
                self._write(directory, weights, progress, history)
            else:
                self._write(directory, weights, progress, LossHistory(history.initial_loss))
                _remove_checkpoint(last_good)
        except OSError as error:
            raise InputError(f"Cannot write in {directory}: {error.strerror}.") from error

    def _save_diverged(
        self, directory: Path, weights: RemoteWeights, progress: TrainingProgress, assessment: DivergenceReport
    ) -> DivergenceError:
        """Return the error for diverged weights. If their loss is finite, first save them in `DIVERGED`."""
        lines = [f"Training has diverged by step {progress.steps}: {assessment}."]
        if has_checkpoint(directory):
            lines.append(f"The checkpoint in {directory} stays at step {self.read_header(directory).steps}.")
        if has_checkpoint(directory / LAST_GOOD):
            lines.append(f"An earlier one is in {directory / LAST_GOOD}.")
        if math.isfinite(assessment.loss):
            (directory / DIVERGED).mkdir(exist_ok=True)
            self._write(directory / DIVERGED, weights, progress, LossHistory(assessment.history.initial_loss))
            lines.append(f"The current state is in {directory / DIVERGED}.")
        return DivergenceError(f"{' '.join(lines)}\nResume with a lower learning rate.")

    def _write(self, directory: Path, weights: RemoteWeights, progress: TrainingProgress, history: LossHistory) -> None:
        header = replace(self._header, **vars(progress), history=history)
        tensors = ((key, weights.read_tensor(weight, slot)) for key, weight, slot in self._list_entries(header))
        entries = chain([(_HEADER, np.array(json.dumps(asdict(header))))], tensors)
        write_arrays(directory / FILE_NAME, entries, is_durable=True)

    def load(
        self, directory: Path, weights: RemoteWeights, get_initial_value: Callable[[WeightSpec], Array]
    ) -> CheckpointHeader:
        """Load the tensors, and return the header. A corrupt checkpoint is rejected before any weight has changed.

        `get_initial_value` supplies the weights that a checkpoint of format version 1 lacks.
        """
        with self._open_archive(directory) as archive:  # open it once, since another trainer may replace the file
            header = self._decode_header(archive)
            self._check_header(header, directory)
            entries = list(self._list_entries(header))
            for key, weight, _ in entries:
                array, expected = archive[key], f"{weight.dtype}{list(weight.shape)}"
                if (actual := f"{array.dtype.name}{list(array.shape)}") != expected:
                    raise ValueError(f"'{key}' is {actual}, not {expected}")
            stored_names = {weight.name for _, weight, _ in entries}
            missing = (weight for weight in self._training.weights if weight.name not in stored_names)
            tensors = ((weight, slot, archive[key]) for key, weight, slot in entries)
            weights.reset(chain(tensors, ((weight, 0, get_initial_value(weight)) for weight in missing)))
        return header

    def read_header(self, directory: Path) -> CheckpointHeader:
        """Return the header. Raise InputError unless the checkpoint is of this model and these weights."""
        with self._open_archive(directory) as archive:
            header = self._decode_header(archive)
        self._check_header(header, directory)
        return header

    def _decode_header(self, archive: np.lib.npyio.NpzFile) -> CheckpointHeader:
        text = str(archive[_HEADER])
        if (version := decode_json(text, _VersionHeader).format_version) > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this autoparallel reads {FORMAT_VERSION}")
        header = decode_json(text, CheckpointHeader)
        if version == 1:  # its adapters are unscaled
            return replace(header, adapter_scales=[1.0] if self._training.adapters else [])
        return header

    def _check_header(self, stored: CheckpointHeader, directory: Path) -> None:
        expected = self._header
        if stored.model != expected.model:
            mismatch = "belongs to a different model"
        elif (stored.optimizer, stored.moments) != (expected.optimizer, expected.moments):
            mismatch = f"was written by a different optimizer: {stored.optimizer} with moments {list(stored.moments)}"
        elif stored.format_version == 1 and (dropped := stored.weights.keys() - expected.weights.keys()):
            raise InputError(
                f"The checkpoint in {directory} has different trained weights, such as '{min(dropped)}'.\n"
                "Resume it with the output directory that wrote it, or partition with --parameter for each such "
                "constant and --untie for each such copy of a tied weight."
            )
        elif stored.weights != expected.weights and not self._is_extended(stored):
            name, _ = min(stored.weights.items() ^ expected.weights.items())
            mismatch = f"has different trained weights or adapters, such as '{name}'"
        elif stored.adapter_scales != expected.adapter_scales:
            scales = stored.adapter_scales
            mismatch = f"has LoRA scales (--lora-alpha / rank) {scales}, expected {expected.adapter_scales}"
        else:
            return
        raise InputError(f"The checkpoint in {directory} {mismatch}.\nUse a different checkpoint directory.")

    def _is_extended(self, stored: CheckpointHeader) -> bool:
        """Return True if this step only adds weights to `stored`. Format version 1 did not select all parameters."""
        are_adapters_added = bool(self._training.adapters) and any(
            weight.name not in stored.weights and not weight.is_statistic for weight in self._training.weights
        )
        is_subset = stored.weights.items() <= self._header.weights.items()
        return stored.format_version == 1 and is_subset and not are_adapters_added

    def _list_entries(self, header: CheckpointHeader) -> Iterator[tuple[str, WeightSpec, int]]:
        """Yield (key, weight, slot) for each tensor. Slot 0 is the weight, and the others are its moments.

        A key has the weight's index among the sorted names, since a name may be any text. A separated weight that
        `header` lacks was trained as its source, and uses the source's entries.
        """
        indices = {name: index for index, name in enumerate(sorted(header.weights))}
        statistics = {weight.name for weight in self._training.weights if weight.is_statistic}
        for edit in self._training.separated:
            if edit.source in indices and edit.name not in statistics:
                indices.setdefault(edit.name, indices[edit.source])
        for weight in sorted((w for w in self._training.weights if w.name in indices), key=lambda w: indices[w.name]):
            for slot, kind in enumerate(("weight", *(() if weight.is_statistic else self._header.moments))):
                yield f"{kind}{indices[weight.name]}", weight, slot

    @contextmanager
    def _open_archive(self, directory: Path) -> Iterator[np.lib.npyio.NpzFile]:
        path = directory / FILE_NAME
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
                yield archive
        except OSError as error:
            raise InputError(f"Cannot read the checkpoint {path}: {error.strerror or error}.") from error
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError, RecursionError) as error:
            raise InputError(f"Cannot read the checkpoint {path}: {error}.") from error


def has_checkpoint(directory: Path) -> bool:
    return (directory / FILE_NAME).exists()


def check_checkpoint_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is writable or can be created."""
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write a checkpoint in {directory}: {ancestor} is not a writable directory.")


def lock_checkpoint(directory: Path) -> ExitStack:
    """Create and lock `directory` until the result is closed. Raise InputError at once if another trainer has it."""
    check_checkpoint_directory(directory)
    lock = ExitStack()
    try:
        lock.enter_context(lock_directory(directory.absolute(), _LOCK_NAME, blocking=False))
    except TimeoutError:
        hint = "Wait for it to end, or give another directory."
        raise InputError(f"Another trainer is using the checkpoint in {directory}.\n{hint}") from None
    except OSError as error:
        raise InputError(f"Cannot write a checkpoint in {directory}: {error.strerror}.") from error
    return lock


def warn_about_changed_settings(previous: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Warn about each setting in `current` that has a different value in `previous`, the checkpoint's settings."""
    for name, value in current.items():
        if previous.get(name, value) != value:
            warnings.warn(f"{name} is {value}, but was {previous[name]} when the checkpoint was written.", stacklevel=2)


def _retain_checkpoint(path: Path, directory: Path) -> None:
    """Copy the checkpoint file `path` into `directory`, unless that already has an earlier one."""
    if not has_checkpoint(directory):
        directory.mkdir(exist_ok=True)
        with replace_file(directory / FILE_NAME, is_durable=True) as temporary_path:
            shutil.copy(path, temporary_path)


def _remove_checkpoint(directory: Path) -> None:
    with suppress(OSError):
        (directory / FILE_NAME).unlink(missing_ok=True)
        with create_temporary_directory(directory):  # removes the temporary files of a killed writer
            pass
        directory.rmdir()
