"""The settings and the data position of `autoparallel train`, which a checkpoint records."""

import math
from dataclasses import dataclass
from typing import Literal

from autoparallel.formats.json_decoding import Natural
from autoparallel.training.sampler import DataPosition


@dataclass(frozen=True)
class RunSettings:
    """Each field has the name of its command-line option."""

    steps: Natural
    learning_rate: float
    warmup_steps: Natural
    schedule: Literal["constant", "linear", "cosine"]
    batch_size: Natural | None
    shuffle: bool
    seed: Natural

    def compute_learning_rate(self, step_index: int) -> float:
        """Return the rate of the step `step_index`, counted from 0. The schedules are those of transformers."""
        if step_index < self.warmup_steps:
            return self.learning_rate * step_index / self.warmup_steps
        progress = (step_index - self.warmup_steps) / max(self.steps - self.warmup_steps, 1)
        factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * factors[self.schedule]


@dataclass(frozen=True)
class RunState:
    settings: RunSettings
    data_digest: str  # of the arrays, so that it does not depend on the file's name or compression
    position: DataPosition
