"""The basic step of layout propagation: derive an op's strategy from the layouts of some of its tensors."""

from collections.abc import Mapping

from autoparallel.rules.factors import FactorKind, Signature
from autoparallel.rules.strategy import OperatorDistAttr
from autoparallel.sharding import ProcessMesh, TensorDistAttr

type Layouts = Mapping[int, TensorDistAttr]
"""Layouts by index in `Signature.tensors`. If two conflict, the earlier entry takes precedence."""


def extend_strategy(
    strategy: OperatorDistAttr, known: Layouts, kinds: tuple[FactorKind, ...] = tuple(FactorKind)
) -> OperatorDistAttr:
    """Return `strategy` with every split in `known` that the rule allows on factors of `kinds`."""
    for index, layout in known.items():
        strategy = strategy.with_tensor_layout(index, layout, kinds)
    return strategy


def infer_strategy(
    signature: Signature, mesh: ProcessMesh, known: Layouts, kinds: tuple[FactorKind, ...] = tuple(FactorKind)
) -> OperatorDistAttr:
    """Like `extend_strategy`, starting from the fully replicated strategy."""
    return extend_strategy(OperatorDistAttr.replicated(signature, mesh), known, kinds)


def matches_layouts(strategy: OperatorDistAttr, known: Layouts) -> bool:
    """Return True if `strategy` splits every tensor in `known` exactly as `known` does."""
    return all(strategy.attr(index).dims == layout.dims for index, layout in known.items())
