"""The validated arguments of `partition` and `annotate`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autoparallel.cluster import Cluster, read_cluster
from autoparallel.cluster.units import SIZE
from autoparallel.compiler.output_files import ProgressCallback
from autoparallel.compiler.pass_manager import Pass
from autoparallel.compiler.pass_selection import DEFAULT_PASSES
from autoparallel.compiler.training_step.options import TrainingOptions
from autoparallel.errors import InputError
from autoparallel.planner.mesh_candidates import build_placeholder_mesh
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.mesh import MAX_RANKS


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The options of one compilation. `partition` documents each field; `training` is None for inference."""

    mesh: str | int | ProcessMesh | None = None
    devices: int | None = None
    memory_limit: int | str | None = None
    cluster: str | os.PathLike[str] | None = None
    backend: str = "mpi"
    shardings: Sequence[tuple[str, str]] = ()
    roles: Sequence[tuple[str, str]] = ()
    ties: Sequence[tuple[str, str]] = ()
    plan: str = "auto"
    dims: Mapping[str, int] | None = None
    workloads: Sequence[tuple[float, Mapping[str, int]]] = ()
    free_dims: Sequence[str] = ()
    objective: str | None = None
    cuts: Sequence[str] = ()
    micro_batches: int | None = None
    passes: Sequence[str | Pass] = ()
    no_passes: Sequence[str] = ()
    strict: bool = False
    ignore_annotations: bool = False
    plan_only: bool = False
    training: TrainingOptions | None = None
    progress: ProgressCallback = lambda step: None

    def __post_init__(self) -> None:
        if self.training and self.ties:
            raise InputError("a training step returns only its loss, so there is no output to --tie")
        if self.plan not in ("auto", "propagate"):
            raise InputError(f"plan must be auto or propagate, got {self.plan!r}")
        if not isinstance(self.backend, str) or self.backend not in DEFAULT_PASSES:
            raise InputError(f"backend must be one of {', '.join(DEFAULT_PASSES)}, got {self.backend!r}")
        if (self.mesh is None) == (self.devices is None):
            raise InputError("give either a mesh (--mesh 2x2) or a number of devices (--devices 4)")
        if self.devices is not None and self.plan != "auto":
            raise InputError("--plan propagate searches nothing, so it needs --mesh and not --devices")
        if self.devices is not None and not (isinstance(self.devices, int) and 1 <= self.devices <= MAX_RANKS):
            raise InputError(f"devices must be an integer from 1 to {MAX_RANKS}, got {self.devices!r}")

    @cached_property
    def initial_mesh(self) -> ProcessMesh:
        """`mesh`, or for a mesh search a placeholder on which any candidate's annotations and cuts are valid."""
        return build_placeholder_mesh(self.devices or 1) if self.mesh is None else ProcessMesh(self.mesh)

    @cached_property
    def hardware(self) -> Cluster:
        """The cluster to plan for, with `backend` and `memory_limit` applied."""
        cluster = replace(Cluster() if self.cluster is None else read_cluster(self.cluster), backend=self.backend)
        if (limit := self.memory_limit) is None:
            return cluster
        limit_text = f"{limit} B" if isinstance(limit, int) else limit
        return cluster.with_memory_limit(SIZE.parse(limit_text, "the memory limit"))


def to_list[T](items: Iterable[T | str]) -> list[T | str]:
    """Return the elements of `items`. A string counts as one element."""
    return [items] if isinstance(items, str) else list(items)


def to_pairs(pairs: Mapping[str, str] | Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return list(pairs.items() if isinstance(pairs, Mapping) else pairs)
