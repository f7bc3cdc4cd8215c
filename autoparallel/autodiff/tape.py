"""Accumulates the cotangents of one graph's values during the backward pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from autoparallel.autodiff.builder import GraphBuilder, SymbolicTensor
from autoparallel.autodiff.registry import get_cotangent_dtype
from autoparallel.ir.training_step import ANCHOR, get_anchor


@dataclass
class Tape:
    """A cotangent is the gradient of the loss with respect to a value. Each consumer adds one term to it."""

    builder: GraphBuilder
    active: set[ir.Value]
    terms: dict[ir.Value, list[SymbolicTensor]] = field(default_factory=lambda: defaultdict(list))

    def add(self, value: ir.Value | None, term: SymbolicTensor) -> None:
        if value in self.active:
            operand = self.builder.wrap_value(value)
            term = term.with_builder(self.builder).cast(get_cotangent_dtype(operand.dtype))
            self.terms[value].append(term.sum_to(operand))

    def get_cotangent(self, value: ir.Value) -> SymbolicTensor | None:
        """Return the sum of the terms of `value`, or None if the loss does not depend on it."""
        if not self.terms.get(value):
            return None
        if len(terms := self.terms[value]) > 1:
            # Sum on the pipeline stage of the last term, so that only the sum is sent back.
            producer = terms[-1].value.producer()
            with self.builder.use_scope(f"{value.name}/cotangent", {ANCHOR: get_anchor(producer)} if producer else {}):
                self.terms[value] = [self.builder.add_all(terms)]
        return self.terms[value][0]

    def get_cotangent_or_zeros(self, value: ir.Value) -> SymbolicTensor:
        return self.get_cotangent(value) or self.make_zeros(value)

    def make_zeros(self, value: ir.Value) -> SymbolicTensor:
        operand = self.builder.wrap_value(value)
        return self.builder.full(operand.dims, 0, get_cotangent_dtype(operand.dtype))


type Backward = Callable[[Tape, Sequence[ir.Node]], None]
"""Backpropagates the cotangents of the nodes' outputs to their inputs."""
