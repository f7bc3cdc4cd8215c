"""The optimizers' hyperparameters, and the scalar inputs of each update. The formulas are PyTorch's."""

import math
from dataclasses import dataclass
from numbers import Real

from autoparallel.errors import InputError
from autoparallel.formats.training import Coefficient, OptimizerSpec

ADAMW_BETAS, ADAMW_DECAY, ADAMW_EPSILON = (0.9, 0.999), 0.01, 1e-8
_CLIP_EPSILON = 1e-6

type _Betas = tuple[float, float]


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: OptimizerSpec
    weight_decay: float
    clip_norm: float | None
    betas: _Betas

    @classmethod
    def from_arguments(
        cls, optimizer: OptimizerSpec, weight_decay: float | None, clip_norm: float | None, betas: _Betas | None
    ) -> Hyperparameters:
        """Validate the arguments of `Trainer`, and apply the optimizer's defaults for those that are None."""
        is_adamw = optimizer.name == "adamw"
        if weight_decay is None:
            weight_decay = ADAMW_DECAY if is_adamw else 0
        check_non_negative("weight_decay", weight_decay)
        if clip_norm is not None and not (isinstance(clip_norm, Real) and clip_norm > 0):
            raise InputError(f"clip_norm must be a number greater than 0, got {clip_norm!r}.")
        if betas is not None and not is_adamw:
            raise InputError("betas applies only to adamw, but this training step uses sgd.")
        betas = ADAMW_BETAS if betas is None else betas
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        if not is_pair or not all(isinstance(beta, Real) and 0 <= beta < 1 for beta in betas):
            raise InputError(f"betas must be two numbers of at least 0 and less than 1, got {betas!r}.")
        return cls(optimizer, weight_decay, clip_norm, betas)

    def to_json(self) -> dict[str, str | float | list[float] | None]:
        """Return the settings by name, as a checkpoint records them."""
        return {
            "momentum": float(self.optimizer.momentum),
            "weight_decay": float(self.weight_decay),
            "clip_norm": self.clip_norm and float(self.clip_norm),
            "betas": [float(beta) for beta in self.betas],
        }

    def compute_coefficients(self, step: int, learning_rate: float, gradient_norm: float) -> dict[Coefficient, float]:
        """Return the scalar inputs of the update of `step`, which counts from 1."""
        clip_scale = 1 if self.clip_norm is None else min(self.clip_norm / (gradient_norm + _CLIP_EPSILON), 1)
        decay_factor = 1 - learning_rate * self.weight_decay
        if self.optimizer.name == "adamw":
            beta1, beta2 = self.betas
            bias_correction = math.sqrt(1 - beta2**step)
            return {
                Coefficient.WEIGHT_SCALE: decay_factor,
                Coefficient.RATE: learning_rate * bias_correction / (1 - beta1**step),
                Coefficient.EPSILON: ADAMW_EPSILON * bias_correction,
                Coefficient.OLD_MEAN: beta1,
                Coefficient.NEW_MEAN: (1 - beta1) * clip_scale,
                Coefficient.OLD_SQUARE: beta2,
                Coefficient.NEW_SQUARE: (1 - beta2) * clip_scale**2,
            }
        if not self.optimizer.momentum:
            return {Coefficient.WEIGHT_SCALE: decay_factor, Coefficient.RATE: learning_rate * clip_scale}
        return {
            Coefficient.RATE: learning_rate,
            Coefficient.DECAY: self.weight_decay,
            Coefficient.OLD_MEAN: self.optimizer.momentum,
            Coefficient.NEW_MEAN: clip_scale,
        }


def check_non_negative(name: str, number: float) -> None:
    if not isinstance(number, Real) or not 0 <= number < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, got {number!r}.")
