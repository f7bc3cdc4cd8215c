"""Roles of mesh axes, and the queries on a mesh that depend on them.

The name of an axis determines its role, which says what the axis is for. Its policy, in `planner/policies.py`, says how
the search achieves that.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autoparallel.sharding.mesh import ProcessMesh


@dataclass(frozen=True)
class AxisRole:
    name: str
    is_pipeline: bool = False  # its ranks run different layers, so it splits no tensor
    splits_batch: bool = False
    divides_weights: bool = False
    divides_experts: bool = False


PIPELINE = AxisRole("pp", is_pipeline=True)
DATA = AxisRole("dp", splits_batch=True)
TENSOR = AxisRole("tp", divides_weights=True)
INNER_TENSOR = AxisRole("tp_inner", divides_weights=True)
"""The ranks of `tp` that share one key/value head. It exists only if the planner has divided `tp` into two axes."""
EXPERT = AxisRole("ep", splits_batch=True, divides_experts=True)
SHORTHAND_ROLES = (PIPELINE, DATA, TENSOR)
"""The axes of a mesh written as `2x2x2`. A mesh with fewer sizes, such as `2x2`, uses the trailing roles."""

_ROLES = {role.name: role for role in (*SHORTHAND_ROLES, INNER_TENSOR, EXPERT)}


def register_role(role: AxisRole) -> None:
    _ROLES[role.name] = role


def has_role(axis: str) -> bool:
    return axis in _ROLES


def get_role(axis: str) -> AxisRole:
    """Return the role of `axis`. An unregistered name is a free axis: the planner splits whatever is cheapest."""
    return _ROLES.get(axis) or AxisRole(axis)


def get_stage_count(mesh: ProcessMesh) -> int:
    return mesh.sizes.get(PIPELINE.name, 1)


def get_stage(mesh: ProcessMesh, rank: int) -> int:
    return mesh.get_coordinates(rank).get(PIPELINE.name, 0)


def get_pipeline_group(mesh: ProcessMesh, rank: int) -> tuple[int, ...]:
    """Return one rank per stage: those whose coordinates differ from `rank` only along the pipeline axis."""
    return mesh.get_group(rank, tuple(axis for axis in mesh.axes if get_role(axis).is_pipeline))


def get_intra_stage_axes(mesh: ProcessMesh) -> tuple[str, ...]:
    """Return all axes except the pipeline axis."""
    return tuple(axis for axis in mesh.axes if not get_role(axis).is_pipeline)


def get_sharding_axes(mesh: ProcessMesh) -> tuple[str, ...]:
    """Return the axes that can split a tensor: the intra-stage axes that have more than one rank."""
    return tuple(axis for axis in get_intra_stage_axes(mesh) if mesh.sizes[axis] > 1)


def get_batch_axes(mesh: ProcessMesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axes if get_role(axis).splits_batch)


def get_expert_axes(mesh: ProcessMesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axes if get_role(axis).divides_experts)


def get_model_parallel_axes(mesh: ProcessMesh) -> tuple[str, ...]:
    """Return the intra-stage axes that do not split the batch. Their ranks work on the same rows."""
    return tuple(axis for axis in get_intra_stage_axes(mesh) if not get_role(axis).splits_batch)
