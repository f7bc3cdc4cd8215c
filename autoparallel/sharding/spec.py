"""`DistTensorSpec`, the description of a tensor that SPMD rules take and return."""

from dataclasses import dataclass

from autoparallel.sharding.attr import TensorDistAttr
from autoparallel.sharding.sizes import Shape


@dataclass(frozen=True)
class DistTensorSpec:
    """A tensor's global shape and its layout.

    Attributes:
        shape: The global shape.
        dist_attr: The layout, or None if it is not decided yet.
        dtype: The NumPy name of the element type.
        contents: The elements of a small input that the rule reads, such as the target shape of a Reshape.
    """

    shape: Shape
    dist_attr: TensorDistAttr | None = None
    dtype: str = "float32"
    contents: Shape | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if self.contents is not None:
            object.__setattr__(self, "contents", tuple(self.contents))
