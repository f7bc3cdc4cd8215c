"""Validates the user's options for a training step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from autoparallel.errors import InputError
from autoparallel.formats.training import OptimizerSpec

ZERO_STAGES = (0, 1, 2, 3)
LOSS_FORMS = "cross-entropy:OUTPUT, causal-lm:OUTPUT, mse:OUTPUT or OUTPUT"


@dataclass(frozen=True)
class TrainingOptions:
    loss: str
    optimizer: OptimizerSpec
    trainable: Sequence[str] = ()
    freeze: Sequence[str] = ()
    lora: int | None = None
    zero: int | None = None  # None lets the planner choose, also for `recompute`
    recompute: bool | None = None
    micro_batches: int | None = None
    lora_alpha: float | None = None  # defaults to the LoRA rank
    parameters: Sequence[str] = ()
    untie: Sequence[str] = ()
    has_memory_limit: bool = False  # the user set a limit; the cluster's memory size does not count

    def __post_init__(self) -> None:
        if not isinstance(self.loss, str) or not self.loss.strip():
            raise InputError(f"unknown loss {self.loss!r}: expected {LOSS_FORMS}")
        if self.zero not in (None, *ZERO_STAGES):
            raise InputError(f"zero must be 0, 1, 2 or 3, got {self.zero!r}")
        for name, count in (("lora", self.lora), ("micro_batches", self.micro_batches)):
            if count is not None and (not isinstance(count, int) or count < 1):
                raise InputError(f"{name} must be an integer of at least 1, got {count!r}")
        if self.lora is not None and (self.parameters or self.untie):
            raise InputError("--lora trains no weight of the model, so --parameter and --untie have no effect")
        if (alpha := self.lora_alpha) is not None:
            if not isinstance(alpha, Real) or not 0 < alpha < math.inf:
                raise InputError(f"lora_alpha must be a finite number greater than 0, got {alpha!r}")
            if self.lora is None:
                raise InputError("--lora-alpha scales the adapters of LoRA.\nGive --lora RANK too.")


def parse_training_options(loss: str | None, optimizer: str, momentum: float, **fields: Any) -> TrainingOptions | None:
    """Return the options with these `fields`, or None if `loss` is None, in which case no other one may be set."""
    if loss is not None:
        return TrainingOptions(loss, _parse_optimizer(optimizer, momentum), **fields)
    is_set = {"optimizer": optimizer != "adamw", "momentum": momentum, **fields}
    is_set["lora_alpha"] = fields["lora_alpha"] is not None
    if name := next(filter(is_set.get, is_set), None):
        flag = {"lora_alpha": "lora-alpha", "parameters": "parameter"}.get(name, name)
        raise InputError(f"--{flag} requires a loss.\nGive one, such as --train cross-entropy:OUTPUT.")
    return None


def _parse_optimizer(name: str, momentum: float) -> OptimizerSpec:
    if not isinstance(momentum, int | float) or not 0 <= momentum < 1:
        raise InputError(f"momentum must be at least 0 and less than 1, got {momentum!r}")
    match str(name).strip().lower():
        case "sgd":
            return OptimizerSpec("sgd", float(momentum))
        case "adamw" if momentum:
            raise InputError("momentum applies only to sgd.\nGive --optimizer sgd, or give AdamW's --betas to `train`.")
        case "adamw":
            return OptimizerSpec("adamw")
    raise InputError(f"unknown optimizer {name!r}: expected adamw or sgd")
