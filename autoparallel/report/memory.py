"""Divides each rank's predicted peak into the parts that reports show."""

import math
from collections.abc import Mapping, Sequence

from autoparallel.formats.plan_record import MemoryRow
from autoparallel.plan import Plan
from autoparallel.report.text import format_bytes
from autoparallel.sharding.roles import get_stage

_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimiser state",
    "activations": "activations",
    "ports": "inputs and outputs",
    "program": "program and constants",
    "loading": "more while it loads",
}


def compute_rank_memory(
    plan: Plan, weight_bytes: Sequence[int], gradient_bytes: Sequence[int], optimizer_bytes: Sequence[int]
) -> list[MemoryRow]:
    """Return the memory of each rank. The three sequences are indexed by rank.

    The memory model predicts only the largest rank of each stage. The others differ from it in these three parts.
    """
    stages = [get_stage(plan.mesh, rank) for rank in range(plan.mesh.size)]
    max_state_bytes: dict[int, int] = {}
    for stage, *parts in zip(stages, weight_bytes, gradient_bytes, optimizer_bytes):
        max_state_bytes[stage] = max(max_state_bytes.get(stage, 0), sum(parts))

    def build_memory(stage: int, weights: int, gradients: int, optimizer_state: int) -> MemoryRow:
        footprint, limit = plan.prediction.footprints[stage], plan.prediction.memory_limits[stage]
        # Folded constants, and prepacked or upcast copies. Negative if constant folding frees part of a weight.
        derived_bytes = footprint.weights - max_state_bytes[stage]
        return MemoryRow(
            weights=max(round(weights + min(derived_bytes, 0)), 0),
            program=round(footprint.program + max(derived_bytes, 0)),
            ports=round(footprint.inputs_and_outputs),
            activations=round(footprint.activations),
            loading=max(round(footprint.loading - footprint.inputs_and_outputs - footprint.activations), 0),
            limit=round(limit) if limit < math.inf else 0,
            gradients=gradients,
            optimizer_state=optimizer_state,
        )

    return list(map(build_memory, stages, weight_bytes, gradient_bytes, optimizer_bytes))


def format_memory_parts(parts: Mapping[str, int], weights_include_state: bool = False) -> list[str]:
    """Return an aligned line for each nonzero entry of `parts`, whose keys are the fields of `MemoryRow`.

    With `weights_include_state`, the entry "weights" also counts the gradients and the optimizer state.
    """
    labels = _LABELS | ({"weights": "weights, gradients and optimiser state"} if weights_include_state else {})
    return [f"{format_bytes(parts[key]):>12}  {label}" for key, label in labels.items() if parts[key]]
