"""The predicted time and memory of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass

from autoparallel.plan.graph import PlanNode
from autoparallel.sharding import ProcessMesh


@dataclass(frozen=True)
class Footprint:
    """The memory use, in bytes, of the rank of a stage that uses the most."""

    weights: float
    inputs_and_outputs: float  # of the model, including a KV cache
    activations: float  # at their peak, including the buffers of collectives
    program: float  # ONNX Runtime's own structures for the loaded nodes
    loading: float  # temporary copies of weights, freed before the first step

    @property
    def peak(self) -> float:
        return self.weights + self.program + max(self.inputs_and_outputs + self.activations, self.loading)


@dataclass(frozen=True)
class Timing:
    """The times, in seconds, of a step that is not split into micro-batches."""

    latency: float  # with one stage working at a time
    period: float  # between two results of a full pipeline: the time of the slowest stage
    stages: tuple[float, ...]  # the busy time of each stage
    nodes: Mapping[PlanNode, float]  # the time of each node on its first stage, including the reshards of its results


@dataclass(frozen=True)
class Prediction:
    mesh: ProcessMesh
    timing: Timing
    micro_batches: int
    step_seconds: float
    rows: int  # the batch size of that step
    latency: float  # of one request: the step time minus the time to transfer the other replicas' inputs and outputs
    footprints: tuple[Footprint, ...]  # by stage
    memory_limits: tuple[float, ...]  # by stage: the memory limit of each of its ranks

    @property
    def throughput(self) -> float:
        """In rows per second."""
        return self.rows / max(self.step_seconds, 1e-12)

    @property
    def peak_bytes(self) -> tuple[float, ...]:
        return tuple(footprint.peak for footprint in self.footprints)

    @property
    def max_peak_bytes(self) -> float:
        return max(self.peak_bytes)

    @property
    def memory_utilization(self) -> float:
        """The highest ratio of peak memory to memory limit over all ranks."""
        return max(peak / limit for peak, limit in zip(self.peak_bytes, self.memory_limits))

    @property
    def fits(self) -> bool:
        return self.memory_utilization <= 1
