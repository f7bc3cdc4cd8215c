"""Weight shards. A shard is sliced from its source only when it is read, and ranks with equal shards share it."""

from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir

from autoparallel.ir.external import iter_chunks
from autoparallel.sharding import TensorDistAttr


class WeightShard(ir.LazyTensor):
    """A lazy tensor: the shard of `global_tensor` that `rank` holds in the layout `attr`."""

    def __init__(self, global_tensor: ir.TensorProtocol, attr: TensorDistAttr, rank: int, name: str | None) -> None:
        self.global_tensor, self._attr, self._rank = global_tensor, attr, rank
        shape = ir.Shape(attr.get_local_shape(rank))  # type: ignore[arg-type]
        super().__init__(self._materialize, global_tensor.dtype, shape, cache=False, name=name)

    def _materialize(self) -> ir.TensorProtocol:
        if not self._attr.split_axes:
            return self.global_tensor
        return ir.Tensor(np.ascontiguousarray(self._attr.get_shard(self.global_tensor.numpy(), self._rank)), self.dtype)

    def iter_chunks(self) -> Iterable[memoryview]:
        return iter_chunks(self._attr.get_shard_view(self.global_tensor.numpy(), self._rank))


def iter_raw_data(tensor: ir.TensorProtocol) -> Iterable[bytes | memoryview]:
    """Return the bytes of `tensor` as ONNX stores them, in chunks. A packed type, such as int4, comes as one chunk."""
    if tensor.dtype.bitwidth < 8:
        return [tensor.tobytes()]
    return tensor.iter_chunks() if isinstance(tensor, WeightShard) else iter_chunks(tensor.numpy())


class WeightShardCache:
    def __init__(self) -> None:
        self._shards: dict[Hashable, WeightShard] = {}

    def get_shard(self, weight: ir.Value, attr: TensorDistAttr, rank: int) -> ir.TensorProtocol:
        """Return the shard of `weight` on `rank`, as the same object for all ranks that hold the same elements."""
        global_tensor = weight.const_value
        assert global_tensor is not None
        if global_tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(global_tensor.string_data(), shape=ir.Shape(global_tensor.shape.numpy()))  # type: ignore[attr-defined]
        coordinates = attr.mesh.get_coordinates(rank) if attr.split_axes else {}
        key = weight, tuple(coordinates[axis] for axis in attr.split_axes)
        if key not in self._shards:
            self._shards[key] = WeightShard(global_tensor, attr, rank, weight.name)
        return self._shards[key]
