"""Converts between layouts and ONNX's sharding specs, which list the devices of each shard and have no mesh."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import starmap

import onnx_ir as ir

from autoparallel.errors import InputError
from autoparallel.interchange.devices import Axes, DevicePlacement, get_shard_ranks
from autoparallel.sharding import Factor, ProcessMesh, Shape, Size, TensorDistAttr, parse_size
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.sizes import exact_quotient, product


def build_spec(value: ir.Value, attr: TensorDistAttr, stages: Sequence[int]) -> ir.ShardingSpec | None:
    """Return the spec of `attr`, or None if ONNX cannot express it: a partial value, or an uneven static split."""
    mesh = attr.mesh
    factors = (factor for dim in attr.dims for factor in dim)
    if attr.partial or any(isinstance(size, int) and size % mesh.get_group_size(axes) for size, axes in factors):
        return None

    def convert_factor(factor: Factor) -> ir.SimpleShardedDim:
        size = factor.size if isinstance(factor.size, int) else ir.SymbolicDim(str(factor.size))
        return ir.SimpleShardedDim(size, mesh.get_group_size(factor.axes))

    shard_ranks = get_shard_ranks(mesh, attr.split_axes, stages)
    # A shard that several devices hold is listed as a group, under a negative key that no device has.
    groups = {-1 - index: ranks for index, ranks in enumerate(shard_ranks) if len(ranks) > 1}
    devices = tuple(groups) or tuple(rank for (rank,) in shard_ranks)
    group_map = tuple(ir.IndexToDeviceGroupMapEntry(key, ranks) for key, ranks in groups.items())
    sharded_dims = {axis: tuple(map(convert_factor, dim)) for axis, dim in enumerate(attr.dims) if get_dim_axes(dim)}
    return ir.ShardingSpec(value, devices, group_map, tuple(starmap(ir.ShardedDim, sharded_dims.items())))


def parse_placement(spec: ir.ShardingSpec, device_count: int) -> DevicePlacement:
    groups = {entry.key: entry.value for entry in spec.index_to_device_group_map}
    shard_devices = tuple(frozenset(groups.get(device, (device,))) for device in spec.device)
    if unknown := sorted(frozenset().union(*shard_devices).difference(range(device_count))):
        raise InputError(f"there is no device {unknown[0]} among {device_count}")
    for dim in spec.sharded_dims:
        if not dim.simple_shardings or any(part.num_shards < 1 for part in dim.simple_shardings):
            raise InputError(f"its axis {dim.axis} has no number of shards")
    counts = tuple(part.num_shards for dim in spec.sharded_dims for part in dim.simple_shardings)
    if not counts and shard_devices:  # replicated on all listed devices
        shard_devices = (frozenset().union(*shard_devices),)
    if product(counts) != len(shard_devices):
        raise InputError(f"it makes {product(counts)} shards, and lists {len(shard_devices)} devices")
    if not all(shard_devices):
        raise InputError("one of its groups has no devices")
    return DevicePlacement(counts, shard_devices)


def parse_layout(spec: ir.ShardingSpec, shape: Shape, mesh: ProcessMesh, axes: Axes) -> TensorDistAttr:
    """Return the layout of `spec`. `axes` has the mesh axes for each of its shard counts."""
    dims: dict[int, tuple[Factor, ...]] = {}
    remaining_axes = iter(axes)
    for dim in spec.sharded_dims:
        if not -len(shape) <= dim.axis < len(shape) or dim.axis % len(shape) in dims:
            raise InputError(f"its axis {dim.axis} is repeated, or is not one of {len(shape)}")
        sizes = _infer_factor_sizes(dim, shape[dim.axis])
        dims[dim.axis % len(shape)] = tuple(Factor(size, next(remaining_axes)) for size in sizes)
    return TensorDistAttr(mesh, tuple(dims.get(index, (Factor(size),)) for index, size in enumerate(shape)))


def _infer_factor_sizes(dim: ir.ShardedDim, size: Size) -> list[Size]:
    """Return the factor sizes of `dim`. One may be unknown and is inferred; several must be dims of the model."""
    parts = dim.simple_shardings
    static = [part.dim for part in parts if isinstance(part.dim, int)]
    remainder = exact_quotient(size, product(static))
    if len(parts) == 1 and not isinstance(size, int):
        return [size]
    unknown_count = len(parts) - len(static)
    with suppress(InputError):
        if unknown_count > 1 and product(named := [parse_size(str(part.dim)) for part in parts]) == size:
            return named
    if remainder is None or unknown_count > 1 or (unknown_count == 0 and remainder != 1):
        raise InputError(f"the sizes {[str(part.dim) for part in parts]} don't make its axis {dim.axis} of {size}")
    return [part.dim if isinstance(part.dim, int) else remainder for part in parts]
