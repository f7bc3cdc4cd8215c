"""The sharding strategy of an op: a layout for each factor of its signature."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from autoparallel.rules.factors import FactorKind, RuleFactor, Signature
from autoparallel.sharding import DimLayout, Factor, ProcessMesh, Size, TensorDistAttr
from autoparallel.sharding.factors import (
    canonicalize_dim,
    divide_dim,
    get_dim_axes,
    is_contiguous,
    join_dims,
    overlay_dims,
    restrict_dim,
)
from autoparallel.sharding.sizes import is_at_most


@dataclass(frozen=True)
class OperatorDistAttr:
    """One way to split an op over a mesh. The layout of every input and output follows from it.

    Attributes:
        signature: The op's factors.
        mesh: The process mesh.
        layouts: The layout of each factor in `signature.factors`.
        partial: Pairs of a mesh axis and an index into `signature.linear`. The inputs of that group are partial along
            that axis.
        input_reduction: The pending reduction of those partial inputs.
    """

    signature: Signature
    mesh: ProcessMesh
    layouts: tuple[DimLayout, ...]
    partial: tuple[tuple[str, int], ...] = ()
    input_reduction: str = "sum"

    @classmethod
    def replicated(cls, signature: Signature, mesh: ProcessMesh) -> OperatorDistAttr:
        """Return the strategy that splits no factor of `signature` on `mesh`."""
        return cls(signature, mesh, tuple((Factor(factor.size),) for factor in signature.factors))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.signature, self.layouts, self.partial, self.input_reduction))

    def __str__(self) -> str:
        sides = (["-" if layout is None else str(layout) for layout in side] for side in (self.inputs, self.outputs))
        inputs, outputs = map("; ".join, sides)
        return f"{inputs} -> {outputs}"

    @cached_property
    def split_factors(self) -> tuple[tuple[RuleFactor, DimLayout], ...]:
        """The factors that are split, each with its layout."""
        pairs = zip(self.signature.factors, self.layouts)
        return tuple((factor, layout) for factor, layout in pairs if get_dim_axes(layout))

    def get_axes(self, kind: FactorKind) -> tuple[str, ...]:
        """Return the mesh axes that split factors of `kind`."""
        return self._get_axes_where(lambda factor: factor.kind == kind)

    def _get_axes_where(self, matches: Callable[[RuleFactor], bool]) -> tuple[str, ...]:
        return tuple(axis for factor, layout in self.split_factors if matches(factor) for axis in get_dim_axes(layout))

    @cached_property
    def dispatch_axes(self) -> tuple[str, ...]:
        """The mesh axes that split both a dispatched and a pass-through factor, as `ep` splits experts and tokens."""
        dispatched = self._get_axes_where(lambda factor: factor.dispatched)
        return tuple(axis for axis in dispatched if axis in self.get_axes(FactorKind.PASS_THROUGH))

    @cached_property
    def axes(self) -> frozenset[str]:
        """All mesh axes that split a factor, or along which inputs are partial."""
        return frozenset(axis for layout in self.layouts for axis in get_dim_axes(layout)).union(dict(self.partial))

    @cached_property
    def tensors(self) -> tuple[TensorDistAttr | None, ...]:
        """The required layout of each input, followed by the layout of each output."""
        return tuple(operand and self.attr(index) for index, operand in enumerate(self.signature.tensors))

    @cached_property
    def _layout_cache(self) -> dict[int, TensorDistAttr]:
        """Tensor layouts by index. They are computed lazily, because an op may have hundreds of operands."""
        return {}

    @cached_property
    def _output_partial_axes(self) -> tuple[str, ...]:
        summed = (axis for axis in self.get_axes(FactorKind.REDUCED) if axis not in self.dispatch_axes)
        return (*summed, *dict(self.partial))

    @property
    def ports(self) -> tuple[TensorDistAttr | None, ...]:
        """Alias of `tensors`."""
        return self.tensors

    def _get_dim_layout(self, dim: tuple[int, ...], size: Size) -> DimLayout:
        layout = join_dims((self.layouts[index] for index in dim), self.mesh)
        axes = get_dim_axes(layout)
        return layout if axes and not self._is_loose(dim) else (Factor(size, axes),)

    def _is_loose(self, dim: tuple[int, ...]) -> bool:
        return len(dim) == 1 and self.signature.factors[dim[0]].loose

    def attr(self, port: int) -> TensorDistAttr:
        """Return the layout of one input or output.

        Args:
            port: The index in `tensors`. A negative index counts from the end.

        Returns:
            The layout that the op requires of that input, or gives to that output.
        """
        if port not in self._layout_cache:
            signature, operand = self.signature, self.signature.tensors[port]
            assert operand is not None, f"tensor {port} is omitted, or the op does not read it"
            index = port % len(signature.tensors)
            partial = tuple(axis for axis, group in self.partial if index in signature.linear[group])
            if index >= len(signature.inputs) or index in signature.addends:
                partial = self._output_partial_axes
            dims = tuple(map(self._get_dim_layout, operand.dims, operand.shape))
            reduction = self.input_reduction if self.partial else signature.reduction
            self._layout_cache[port] = TensorDistAttr(self.mesh, dims, partial, reduction)
        return self._layout_cache[port]

    @property
    def inputs(self) -> tuple[TensorDistAttr | None, ...]:
        """The required layout of each input, or None for an input that is omitted or not read."""
        return self.tensors[: len(self.signature.inputs)]

    @property
    def outputs(self) -> tuple[TensorDistAttr | None, ...]:
        """The layout of each output, or None for an omitted output."""
        return self.tensors[len(self.signature.inputs) :]

    def with_tensor_layout(
        self, port: int, attr: TensorDistAttr, kinds: tuple[FactorKind, ...] = tuple(FactorKind)
    ) -> OperatorDistAttr:
        """Add as many splits of one tensor as the rule allows. Existing splits are never removed.

        Args:
            port: The index of the tensor in `tensors`.
            attr: The layout whose splits are added.
            kinds: The kinds of factor that may be split.

        Returns:
            The extended strategy, or `self` if no split could be added.
        """
        operand = self.signature.tensors[port]
        strategy = self
        for dim, layout in zip(operand.dims, attr.dims) if operand else ():
            for index, candidate in zip(dim, self._divide_layout(dim, layout)):
                if get_dim_axes(candidate) and self.signature.factors[index].kind in kinds:
                    current_axes = get_dim_axes(strategy.layouts[index])
                    used_elsewhere = strategy.axes.difference(current_axes, strategy._get_shareable_axes(index))
                    candidate = restrict_dim(candidate, set(get_dim_axes(candidate)) - used_elsewhere, self.mesh)
                    keeps_current_splits = restrict_dim(candidate, current_axes, self.mesh) == strategy.layouts[index]
                    if keeps_current_splits:
                        strategy = strategy.with_layout(index, candidate) or strategy
        return strategy

    def _get_shareable_axes(self, index: int) -> set[str]:
        """Return the mesh axes that factor `index` may use although another factor does. At most two share an axis."""
        if self.signature.factors[index].dispatched:
            return set(self.get_axes(FactorKind.PASS_THROUGH))
        if self.signature.factors[index].kind != FactorKind.PASS_THROUGH:
            return set()
        return set(self._get_axes_where(lambda factor: factor.dispatched)).difference(self.dispatch_axes)

    def _divide_layout(self, dim: tuple[int, ...], layout: DimLayout) -> tuple[DimLayout, ...]:
        """Divide the `layout` of a dim into one per factor. Mesh axes that do not fit are dropped, innermost first."""
        factors = [self.signature.factors[index] for index in dim]
        axes = get_dim_axes(layout)
        if self._is_loose(dim):
            return ((Factor(factors[0].size, axes),),) if len(layout) == 1 else ()
        for axis_count in range(len(axes), 0, -1):
            sizes = tuple(factor.size for factor in factors)
            if parts := divide_dim(restrict_dim(layout, axes[:axis_count], self.mesh), sizes, self.mesh):
                return parts
        return ()

    def with_layout(self, index: int, layout: DimLayout) -> OperatorDistAttr | None:
        """Replace the layout of one factor.

        Args:
            index: The index of the factor in `signature.factors`.
            layout: Its new layout.

        Returns:
            The new strategy, or None if the rule does not allow it.
        """
        factor, layout = self.signature.factors[index], canonicalize_dim(layout, self.mesh)
        if layout == self.layouts[index]:
            return self
        if factor.kind == FactorKind.REPLICATED:
            return None
        if (factor.contiguous and not is_contiguous(layout)) or (factor.loose and len(layout) > 1):
            return None
        if factor.needs_nonempty and not all(is_at_most(self.mesh.get_group_size(axes), size) for size, axes in layout):
            return None
        return replace(self, layouts=(*self.layouts[:index], layout, *self.layouts[index + 1 :]))._check_reduction()

    def with_partial(self, axis: str, group: int, reduction: str) -> OperatorDistAttr | None:
        """Make one group of linear inputs partial along a mesh axis.

        Args:
            axis: The mesh axis.
            group: The index of the group in `signature.linear`.
            reduction: The pending reduction of those inputs.

        Returns:
            The new strategy, or None if `axis` is in use or the op does not commute with `reduction`.
        """
        if axis in self.axes or (self.partial and reduction != self.input_reduction):
            return None
        partial = tuple(sorted((*self.partial, (axis, group))))
        return replace(self, partial=partial, input_reduction=reduction)._check_reduction()

    def with_input_partials(self, inputs: Mapping[int, TensorDistAttr]) -> OperatorDistAttr:
        """Keep the op partial along each mesh axis along which a complete group of linear inputs is already partial.

        Args:
            inputs: The current layouts of the inputs, by index.

        Returns:
            The extended strategy.
        """
        strategy = self
        for group, indices in enumerate(self.signature.linear):
            attrs = [inputs[index] for index in indices if index in inputs]
            if len(attrs) == len(indices) and len({attr.reduction for attr in attrs}) == 1:
                for axis in attrs[0].partial:
                    if all(axis in attr.partial for attr in attrs):
                        strategy = strategy.with_partial(axis, group, attrs[0].reduction) or strategy
        return strategy

    def _check_reduction(self) -> OperatorDistAttr | None:
        """Return `self` if the op commutes with the reduction of its partial inputs, and None otherwise.

        A value can have only one kind of pending reduction.
        """
        signature = self.signature
        only_moves = signature.moves and not self.get_axes(FactorKind.REDUCED)
        commutes = self.input_reduction == signature.reduction or only_moves
        return self if commutes or not self.partial else None

    def restrict(self, axes: Container[str]) -> OperatorDistAttr:
        """Return the strategy with only the mesh axes in `axes` left in its factor layouts."""
        return replace(self, layouts=tuple(restrict_dim(layout, axes, self.mesh) for layout in self.layouts))

    def overlay(self, inner: OperatorDistAttr) -> OperatorDistAttr | None:
        """Combine with `inner`, which uses other mesh axes. Return None if the rule does not allow the combination."""
        result: OperatorDistAttr | None = self
        for index, (outer_layout, inner_layout) in enumerate(zip(self.layouts, inner.layouts)):
            layout = overlay_dims(outer_layout, inner_layout, self.mesh)
            result = result.with_layout(index, layout) if result and layout else None
        for axis, group in inner.partial:
            result = result and result.with_partial(axis, group, inner.input_reduction)
        return result
