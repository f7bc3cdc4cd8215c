"""Gives one name to data-dependent sizes with equal estimates, such as each expert's row count, so nodes can merge."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache

from autoparallel.ir.inference import Facts
from autoparallel.plan import PlanGraph
from autoparallel.rules import OperatorDistAttr, Signature
from autoparallel.rules.factors import Operand
from autoparallel.sharding import DimLayout, Factor, Size
from autoparallel.sharding.sizes import get_symbols, substitute, symbol


class SizeCanonicalizer:
    """Only the search sees the canonical names. They represent different sizes, so they are never passed to a rule."""

    def __init__(self, facts: Facts, graph: PlanGraph) -> None:
        self._names: dict[str, Size] = {}
        canonical_names: dict[Hashable, str] = {}
        for name, estimate in facts.estimated_sizes.items():
            key = substitute(estimate, self._names), symbol(name) in graph.routed_sizes, name in facts.bounded_symbols
            if canonical_names.setdefault(key, name) != name:
                self._names[name] = symbol(canonical_names[key])
        self._rename_size = cache(lambda size: substitute(size, self._names))
        self._signatures: dict[Signature, Signature] = {}
        self._interned: dict[Hashable, Signature] = {}

    def canonicalize(self, strategy: OperatorDistAttr) -> OperatorDistAttr:
        signature = self._rename_signature(strategy.signature)
        if signature is strategy.signature:
            return strategy
        layouts = tuple(tuple(Factor(self._rename_size(size), axes) for size, axes in dim) for dim in strategy.layouts)
        return replace(strategy, signature=signature, layouts=layouts)

    def restore(self, strategy: OperatorDistAttr, signature: Signature) -> OperatorDistAttr:
        """Invert `canonicalize` for a node whose original signature is `signature`."""
        if not self._names or signature is strategy.signature:
            return strategy
        layouts = map(self._restore_layout, strategy.layouts, (factor.size for factor in signature.factors))
        return replace(strategy, signature=signature, layouts=tuple(layouts))

    def _restore_layout(self, layout: DimLayout, size: Size) -> DimLayout:
        if len(layout) == 1:
            return (Factor(size, layout[0].axes),)
        original_names = {str(self._names.get(name, name)): symbol(name) for name in get_symbols(size)}
        if len(original_names) < len(get_symbols(size)):  # two symbols share a name, so the factors are ambiguous
            return (Factor(size),)
        return tuple(Factor(substitute(factor_size, original_names), axes) for factor_size, axes in layout)

    def _rename_signature(self, signature: Signature) -> Signature:
        if not self._names:
            return signature
        if signature not in self._signatures:
            factors = tuple(factor._replace(size=self._rename_size(factor.size)) for factor in signature.factors)
            inputs, outputs = (tuple(map(self._rename_operand, side)) for side in (signature.inputs, signature.outputs))
            flops, width = self._rename_size(signature.flops), self._rename_size(signature.width)
            renamed = replace(signature, factors=factors, inputs=inputs, outputs=outputs)
            renamed = replace(renamed, flops=flops, width=width, build_variant=None)
            self._signatures[signature] = self._interned.setdefault(renamed.structural_key, renamed)
        return self._signatures[signature]

    def _rename_operand(self, operand: Operand | None) -> Operand | None:
        return operand and operand._replace(shape=tuple(map(self._rename_size, operand.shape)))
