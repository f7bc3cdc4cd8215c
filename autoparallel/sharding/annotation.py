"""Parser for the layout syntax of annotations, such as `dp,?`, `_,x+y` and `_,3*12:tp*64`."""

import re
from dataclasses import dataclass

from autoparallel.errors import InputError
from autoparallel.sharding.factors import DimLayout, Factor, canonicalize_dim, get_dim_axes, get_dim_size
from autoparallel.sharding.mesh import ProcessMesh, normalize_axis_name
from autoparallel.sharding.sizes import Shape, Size, is_at_most, parse_size


@dataclass(frozen=True)
class Annotation:
    """The layout that the user requests for one value.

    Attributes:
        dims: The layout of each dim, or None where the entry is `?` and the planner decides.
        unfactored_dims: The indices of the dims whose entry does not say which factor is split.
        partial: The mesh axes along which the value is partial.
        reduction: The reduction that combines the partial values.
    """

    dims: tuple[DimLayout | None, ...]
    unfactored_dims: frozenset[int] = frozenset()
    partial: tuple[str, ...] = ()
    reduction: str = "sum"

    @classmethod
    def parse(cls, text: str, mesh: ProcessMesh, shape: Shape) -> Annotation:
        """Parse the layout `text` of a tensor with the global `shape`. Raise InputError if it does not fit."""
        try:
            partial_match = re.search(r"(?:^|\s)(sum|max|min|prod)\(([^(),]*)\)\s*$", text)
            dims_text = (text[: partial_match.start()] if partial_match else text).strip()
            entries = _split_top_level(dims_text, ",") if dims_text else []
            if len(entries) != len(shape):
                raise InputError(f"expected one entry for each of {len(shape)} dims, got {len(entries)}")
            dims = [_parse_dim(entry, size, mesh) for entry, size in zip(entries, shape)]
            partial = _parse_axes(partial_match[2], mesh) if partial_match else ()
            used_axes = [*partial, *(axis for dim in dims if dim for axis in get_dim_axes(dim))]
            for axis in mesh.axes:
                if used_axes.count(axis) > 1:
                    raise InputError(f"it uses the axis {axis} twice")
        except InputError as error:
            raise InputError(f"the layout {text!r} does not fit the shape {list(shape)}: {error}") from None
        unfactored_dims = frozenset(i for i, entry in enumerate(entries) if ":" not in entry)
        canonical_dims = tuple(dim and canonicalize_dim(dim, mesh) for dim in dims)
        return cls(canonical_dims, unfactored_dims, partial, partial_match[1] if partial_match else "sum")

    @property
    def axes(self) -> frozenset[str]:
        """The mesh axes that the annotation names."""
        return frozenset(axis for dim in self.dims if dim for axis in get_dim_axes(dim)).union(self.partial)


def _parse_dim(text: str, size: Size, mesh: ProcessMesh) -> DimLayout | None:
    if text == "?":
        return None
    if text == "_":
        return (Factor(size),)
    if ":" not in text and "*" not in text:
        return (Factor(size, _parse_axes(text, mesh)),)
    factors = []
    for factor_text in _split_top_level(text, "*"):
        size_text, colon, axes = factor_text.partition(":")
        factors.append(Factor(parse_size(size_text), _parse_axes(axes, mesh) if colon else ()))
    layout = tuple(factors)
    if get_dim_size(layout) != size or any(is_at_most(factor.size, -1) for factor in layout):
        raise InputError(f"the factors of {text} multiply to {get_dim_size(layout)}, but the dim has size {size}")
    return layout


def _parse_axes(text: str, mesh: ProcessMesh) -> tuple[str, ...]:
    axes = tuple(normalize_axis_name(name.strip()) for name in text.split("+"))
    for axis in axes:
        if axis not in mesh.axes:
            raise InputError(f"the mesh {mesh} has no axis {axis!r}; use an axis, _ (replicated) or ? (open)")
    return axes


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is not inside parentheses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]
