"""The summary's memory figures, and its list of the meshes that `--devices` tried."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autoparallel.plan.prediction import Prediction
from autoparallel.report.text import format_bytes, format_seconds

MAX_LISTED_MESHES = 5


@dataclass(frozen=True)
class MeshCandidate:
    mesh: str
    latency_seconds: float
    rows_per_second: float
    peak_bytes: int

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> MeshCandidate:
        mesh = str(prediction.mesh.as_requested)
        return cls(mesh, prediction.latency, prediction.throughput, math.ceil(prediction.max_peak_bytes))


def get_memory_limit(prediction: Prediction) -> int | None:
    """Return the memory limit of the rank with the highest peak, or None if it is unlimited."""
    limit = max(zip(prediction.peak_bytes, prediction.memory_limits))[1]
    return int(limit) if limit < math.inf else None


def format_ranking(candidates: Sequence[MeshCandidate]) -> list[str]:
    """Return a line for the chosen mesh, and one for each of the next best."""
    listed = candidates[:MAX_LISTED_MESHES]
    width = max((len(entry.mesh) for entry in listed), default=0)
    return [
        f"{entry.mesh:{width}}  latency {format_seconds(entry.latency_seconds):>8}, "
        f"{entry.rows_per_second:8.1f} rows/s, "
        f"peak {format_bytes(entry.peak_bytes):>10}{'  (chosen)' if index == 0 else ''}"
        for index, entry in enumerate(listed)
    ]
