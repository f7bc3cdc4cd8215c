"""Enumerates the candidate meshes for a device count."""

import math
from collections.abc import Iterator
from itertools import product

from autoparallel.plan import Request
from autoparallel.planner.policies import get_policy, list_searched_axes
from autoparallel.sharding import ProcessMesh
from autoparallel.sharding.roles import DATA, PIPELINE, TENSOR

FREE_AXIS = "x"


def build_placeholder_mesh(device_count: int) -> ProcessMesh:
    """Return the mesh of a request before a mesh search. It has the axis of every role, and one stage per device."""
    return ProcessMesh(dict.fromkeys(list_searched_axes(), 1) | {PIPELINE.name: device_count})


def list_candidate_meshes(request: Request, device_count: int, activations_outweigh_weights: bool) -> list[ProcessMesh]:
    """Return the meshes to consider. Every annotated axis is in all of them, with a size above 1 if possible."""
    annotated_axes = request.annotated_axes
    factorizations = (sizes for sizes in _iter_factorizations(device_count) if _is_accepted(sizes, request))
    candidates = [_drop_unused_axes(_order_axes_by_host(sizes, request), annotated_axes) for sizes in factorizations]
    if splitting := [sizes for sizes in candidates if all(sizes.get(axis, 1) > 1 for axis in annotated_axes)]:
        candidates = splitting
    # The best split may be of neither the weights nor the batch, but of the height of an image, for example.
    is_unconstrained = not annotated_axes and _is_accepted({PIPELINE.name: 1}, request)
    if device_count > 1 and is_unconstrained and (request.batch is None or activations_outweigh_weights):
        candidates.append({FREE_AXIS: device_count})
    return list(map(ProcessMesh, candidates))


def _is_accepted(sizes: dict[str, int], request: Request) -> bool:
    return all(get_policy(axis).accepts_size(request, size) for axis, size in sizes.items())


def _drop_unused_axes(sizes: dict[str, int], annotated_axes: set[str]) -> dict[str, int]:
    """Drop the axes of size 1 that are not in `annotated_axes`. The result has at least one axis."""
    return {axis: size for axis, size in sizes.items() if size > 1 or axis in annotated_axes} or {TENSOR.name: 1}


def _iter_factorizations(device_count: int) -> Iterator[dict[str, int]]:
    """Yield every factorization of `device_count` into axis sizes. The data axis takes the remaining factor."""
    axes = list_searched_axes()
    other_axes = [axis for axis in reversed(axes) if axis != DATA.name]
    divisors = [divisor for divisor in range(1, device_count + 1) if device_count % divisor == 0]
    for sizes in product(divisors, repeat=len(other_axes)):
        replicas, remainder = divmod(device_count, math.prod(sizes))
        if not remainder:
            chosen = dict(zip(other_axes, sizes))
            yield {axis: chosen.get(axis, replicas) for axis in axes}


def _order_axes_by_host(sizes: dict[str, int], request: Request) -> dict[str, int]:
    """Move the data axis to the front if that keeps each replica's pipeline on one host."""
    cluster, device_count = request.cluster, math.prod(sizes.values())
    replica_fits_host = device_count // sizes[DATA.name] <= cluster.devices_per_host < device_count
    return {DATA.name: sizes[DATA.name]} | sizes if len(cluster.devices) == 1 and replica_fits_host else sizes
