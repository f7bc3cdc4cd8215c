"""The loop of `train`, which saves the checkpoint and the export however training ends."""

import math
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import click

from autoparallel.cli.progress import GuardedStream, show_progress
from autoparallel.errors import AutoParallelError
from autoparallel.training import Trainer
from autoparallel.training.checkpoints import has_checkpoint
from autoparallel.training.divergence import DIVERGENCE_LIMIT, OVERWRITE_LIMIT, DivergenceError
from autoparallel.training.run import TrainingRun
from autoparallel.training.signals import defer_signals


@dataclass
class TrainingLoop:
    trainer: Trainer
    run: TrainingRun
    stdout: GuardedStream
    step_count: int
    checkpoint: Path | None
    checkpoint_interval: int
    eval_interval: int
    export: Path | None
    _saved_step: int | None = None
    _errors: list[AutoParallelError] = field(default_factory=list)

    def train(self) -> None:
        """Train to `step_count`, then write the checkpoint and the export. Each is attempted even if another fails."""
        trainer, initial_step = self.trainer, self.trainer.steps
        is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        with defer_signals([signal.SIGINT, signal.SIGTERM, *([] if is_nohup else [signal.SIGHUP])]) as signals:
            self._report_start()
            with self._collect_error():
                self._run_steps(signals)
            is_complete, has_trained = trainer.steps == self.step_count, trainer.steps > initial_step
            if is_complete or has_trained:
                with self._collect_error():
                    self._save_checkpoint()
            is_saved = self._saved_step == trainer.steps
            is_rejected = any(isinstance(error, DivergenceError) for error in self._errors)
            if self.export and not is_rejected and (is_complete or (has_trained and not is_saved)):
                with self._collect_error():
                    self._export_model(self.export, is_complete)
            if is_complete and not signals and not is_rejected:
                with self._collect_error():
                    self._evaluate()
        if self._errors:
            raise type(self._errors[0])("\n".join(dict.fromkeys(map(str, self._errors))))
        if not is_complete:
            hint = f" Run the same command to resume from {click.format_filename(self.checkpoint or '')}."
            print(f"Stopped after step {trainer.steps}.{hint if self.checkpoint else ''}", file=sys.stderr)
            raise click.exceptions.Exit(128 + signals[0])

    def _report_start(self) -> None:
        steps = self.trainer.steps
        if self.checkpoint and has_checkpoint(self.checkpoint):
            self._saved_step, name = steps, click.format_filename(self.checkpoint)
            if steps >= self.step_count:
                print(f"Nothing to train: the checkpoint in {name} already has {steps} steps. Raise --steps for more.")
                return
            print(f"Resuming from step {steps} of the checkpoint in {name}")
            self.run.resume(self.trainer)
        elif not self.step_count:
            print("Nothing to train: --steps is 0.")

    def _run_steps(self, signals: list[int]) -> None:
        trainer = self.trainer
        with show_progress(trainer.steps, self.step_count) as report_step:
            while trainer.steps < self.step_count and not signals:
                loss = self.run.run_step(trainer)
                report_step(trainer.steps, loss)
                # Without a checkpoint, stopping would discard the optimizer state.
                if self.stdout.has_failed and self.checkpoint:
                    signals.append(signal.SIGPIPE)
                if trainer.steps == self.step_count or signals:
                    break
                if trainer.steps % self.checkpoint_interval == 0:
                    try:
                        self._save_checkpoint()
                    except AutoParallelError as error:  # a later attempt may succeed, and so may the export
                        warnings.warn(f"No checkpoint was written at step {trainer.steps}. {error}", stacklevel=1)
                if trainer.steps % self.eval_interval == 0:
                    self._evaluate()

    def _save_checkpoint(self) -> None:
        if self.checkpoint and self._saved_step != self.trainer.steps:
            self.trainer.save(self.checkpoint)
            self._saved_step = self.trainer.steps

    def _evaluate(self) -> None:
        if (loss := self.run.evaluate(self.trainer)) is not None:
            print(f"validation loss after step {self.trainer.steps}: {loss:.6g}")

    def _export_model(self, path: Path, is_complete: bool) -> None:
        """Export to `path`, or to a name with the step if the run is unfinished, or diverged and `path` exists."""
        assessment = self.trainer.assess_weights()
        if assessment.growth > OVERWRITE_LIMIT:
            warnings.warn(f"Training has diverged: {assessment}. Lower the learning rate.", stacklevel=1)
        is_rejected = assessment.growth > OVERWRITE_LIMIT and (path.exists() or not math.isfinite(assessment.loss))
        if is_rejected:
            self._errors.append(DivergenceError(f"Training has diverged, so {path} was not written."))
        if not is_complete and assessment.growth > DIVERGENCE_LIMIT:
            return
        if is_rejected or not is_complete:
            path = path.with_stem(f"{path.stem}.step{self.trainer.steps}")
        self.trainer.export(path)
        print(f"Wrote {click.format_filename(path)}")

    @contextmanager
    def _collect_error(self) -> Iterator[None]:
        try:
            yield
        except AutoParallelError as error:
            self._errors.append(error)
