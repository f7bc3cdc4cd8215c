"""Detects diverged weights before a checkpoint is written.

Losses differ between batches, and a step's loss is that of the weights before its update. The current weights are
therefore evaluated on two known batches: the probe, which is the first batch since the start or a load, and the last
batch. If either loss is high, the initial weights are evaluated on the batch with the highest loss, which shows whether
the data is the cause.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from autoparallel.errors import AutoParallelError
from autoparallel.training.remote_weights import MicroBatches, RemoteWeights

OVERWRITE_LIMIT = 10
"""Weights whose loss exceeds this multiple of the initial loss do not overwrite a checkpoint."""
DIVERGENCE_LIMIT = 1000
"""Weights whose loss exceeds this multiple of the initial loss are not saved as a first checkpoint either."""
_MIN_LOSS_SCALE = 0.1  # lower bound on the initial loss, which is near 0 for a fitted model or a signed objective
_WORSENING_FACTOR = 2
_NOISE_FRACTION = 0.1  # of the initial loss; a smaller increase does not count as a regression


class DivergenceError(AutoParallelError):
    """The weights have diverged, and were not written over a checkpoint."""


@dataclass(frozen=True)
class LossHistory:
    initial_loss: float = 0  # the largest magnitude of a loss that was measured before training
    best_loss: float | None = None  # the lowest loss of the probe
    is_worse_than_initial: bool = False  # of the weights that were assessed last


@dataclass(frozen=True)
class DivergenceReport:
    """The result of comparing the loss of the current weights with the initial loss."""

    history: LossHistory
    loss: float = 0  # of the current weights
    growth: float = 0  # `loss` over the initial loss; infinite if `loss` is not finite; 0 if the data is the cause
    has_regressed: bool = False  # the probe's loss is well above `history.best_loss`

    def __str__(self) -> str:
        return f"the loss is {self.loss:.4g}, but was at most {self.history.initial_loss:.4g} at the start"


@dataclass(frozen=True)
class _RecordedStep:
    batches: MicroBatches
    index: int
    loss: float


class DivergenceDetector:
    """Assesses `weights`. `load_initial_weights` puts a temporary copy of the source's weights on the ranks."""

    def __init__(
        self, weights: RemoteWeights, load_initial_weights: Callable[[], RemoteWeights], history: LossHistory
    ) -> None:
        self._weights, self._load_initial_weights = weights, load_initial_weights
        self._assessment = DivergenceReport(history, has_regressed=history.best_loss is not None)
        self._history = history
        self._probe: _RecordedStep | None = None
        self._unassessed_step: _RecordedStep | None = None
        self._hardest_step: _RecordedStep | None = None  # since the initial weights were last measured

    def record_step(self, batches: MicroBatches, step_index: int, loss: float) -> None:
        """Record a step after its update."""
        self._unassessed_step = step = _RecordedStep(copy.deepcopy(batches), step_index, loss)
        if self._probe is None:
            self._probe = step
            self._record_initial_loss(loss)
            self._record_probe_loss(loss)
        if self._hardest_step is None or loss > self._hardest_step.loss:
            self._hardest_step = step

    def assess_weights(self) -> DivergenceReport:
        """Compare the loss of the current weights with the initial one. The result is cached until the next step."""
        probe, last_step = self._probe, self._unassessed_step
        if probe is None or last_step is None:
            return self._assessment
        probe_loss = _measure_loss(self._weights, probe)
        last_loss = probe_loss if last_step is probe else _measure_loss(self._weights, last_step)
        if self._hardest_step and _WORSENING_FACTOR * self._history.initial_loss < max(probe_loss, last_loss):
            self._record_initial_loss(_measure_loss(self._load_initial_weights(), self._hardest_step))
            self._hardest_step = None
        initial_loss = self._history.initial_loss
        scale = max(initial_loss, _MIN_LOSS_SCALE)
        growth, loss = max((probe_loss / scale, probe_loss), (last_loss / max(scale, last_step.loss), last_loss))
        if max(last_step.loss, last_loss) <= initial_loss and math.isfinite(loss):  # only the probe is fitted badly
            growth = 0
        best_loss = self._record_probe_loss(probe_loss)
        has_regressed = probe_loss > best_loss + max(abs(best_loss), _NOISE_FRACTION * initial_loss)
        self._history = replace(self._history, is_worse_than_initial=loss > _WORSENING_FACTOR * initial_loss)
        self._assessment, self._unassessed_step = DivergenceReport(self._history, loss, growth, has_regressed), None
        return self._assessment

    def _record_initial_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            self._history = replace(self._history, initial_loss=max(self._history.initial_loss, abs(loss)))

    def _record_probe_loss(self, loss: float) -> float:
        """Return the new `best_loss`."""
        best_loss = loss if self._history.best_loss is None else min(loss, self._history.best_loss)
        self._history = replace(self._history, best_loss=best_loss)
        return best_loss


def _measure_loss(weights: RemoteWeights, step: _RecordedStep) -> float:
    loss = weights.compute_gradient(step.batches, step.index).loss
    return loss if math.isfinite(loss) else math.inf
