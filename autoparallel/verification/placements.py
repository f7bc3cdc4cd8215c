"""Locates the reference model's values in the rank programs, by name and by the layouts in `plan.json`."""

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from autoparallel.formats.plan_record import OpRow, PlanRecord, TypeLayoutRow
from autoparallel.ir import Block, Program
from autoparallel.sharding import DimLayout, Factor, ProcessMesh, Size, TensorDistAttr, parse_size
from autoparallel.sharding.factors import get_dim_axes
from autoparallel.sharding.sizes import evaluate, get_symbols, product

_GUARD_BRANCHES = ("work", "skip")
_SUFFIXES = ("/produced/work", "/produced", "/work", "")
"""The suffixes that the partitioner adds before an annotation's reshard and inside a guard, earliest value first."""
_RENUMBERED = re.compile(r"\.\d+$")


class ValueKey(NamedTuple):
    """Identifies a value. Branches reuse names, so it includes the attribute names of the enclosing subgraphs."""

    bodies: tuple[str, ...]
    name: str


@dataclass(frozen=True, eq=False)
class PlannedValue:
    """A value of the reference model, with the layout in which the plan produces it."""

    key: ValueKey
    value: ir.Value
    block: Block
    op: OpRow
    layout: TensorDistAttr

    def can_bind(self, known: Container[str]) -> bool:
        """Return True if the value's shape and the `known` symbols determine the size of each factor."""
        split = (dim for dim in self.layout.dims if get_dim_axes(dim))
        return all(sum(not _is_known(factor.size, known) for factor in dim) <= 1 for dim in split)

    def may_have_routed_rows(self, routed_sizes: Container[Size]) -> bool:
        """Return True if one of `routed_sizes` is sharded. The ranks reorder such rows, so they cannot be assembled."""
        return any(factor.axes and factor.size in routed_sizes for dim in self.layout.dims for factor in dim)

    def bind_layout(self, shape: Sequence[int], sizes: Mapping[str, int]) -> TensorDistAttr:
        dims = tuple(_bind_dim(dim, length, sizes) for dim, length in zip(self.layout.dims, shape, strict=True))
        return TensorDistAttr(self.layout.mesh, dims, self.layout.partial, self.layout.reduction)


def _is_known(size: Size, known: Container[str]) -> bool:
    return all(name in known for name in get_symbols(size))


def _bind_dim(dim: DimLayout, length: int, sizes: Mapping[str, int]) -> DimLayout:
    if len(dim) == 1 or not get_dim_axes(dim):
        return (Factor(length, get_dim_axes(dim)),)
    known = {index: evaluate(factor.size, sizes) for index, factor in enumerate(dim) if _is_known(factor.size, sizes)}
    remainder = length // max(evaluate(product(known.values()), {}), 1)
    return tuple(Factor(known.get(index, remainder), factor.axes) for index, factor in enumerate(dim))


def parse_recorded_layout(row: TypeLayoutRow, mesh: ProcessMesh) -> TensorDistAttr | None:
    """Return the layout in `row`, or None if its number of dims is unknown."""
    dims = ast.parse(row.type[row.type.index("[") :], mode="eval").body
    texts = list(map(ast.unparse, dims.elts)) if isinstance(dims, ast.List) else ["..."]
    return None if texts == ["..."] else TensorDistAttr.parse(row.layout, mesh, tuple(map(parse_size, texts)))


def find_planned_values(program: Program, record: PlanRecord, mesh: ProcessMesh) -> list[PlannedValue]:
    """Return the planned values in program order, except those whose key is ambiguous."""
    values: dict[ValueKey, list[tuple[ir.Value, Block]]] = defaultdict(list)
    for block in program.blocks:
        for value in block.defined_values:
            values[ValueKey(_get_enclosing_bodies(block), value.name or "")].append((value, block))
    layouts, planned = [parse_recorded_layout(row, mesh) for row in record.forms], []
    for tensor in record.tensors:
        op, layout = record.ops[tensor.op], layouts[tensor.form]
        key = ValueKey(tuple(record.blocks[block].name for block in record.get_block_path(op.block)), tensor.name)
        if op.role in ("op", "weight") and layout is not None and len(values[key]) == 1:
            value, block = values[key][0]
            shape = program.facts.infos[value].shape
            if shape is None or len(shape) == len(layout.dims):  # the directory may be for another model
                planned.append(PlannedValue(key, value, block, op, layout))
    return planned


def _get_enclosing_bodies(block: Block) -> tuple[str, ...]:
    bodies = (body for body in block.scope_chain if body.owner and body.graph.name not in _GUARD_BRANCHES)
    return tuple(body.name for body in bodies)[::-1]


class RankValues:
    """Indexes the values of a rank's program by their keys in the reference model, whose values have `names`."""

    def __init__(self, program: ir.Model, names: Container[str | None]) -> None:
        self._values: dict[ValueKey, list[tuple[ir.Value, Block]]] = defaultdict(list)
        for block in Block(program.graph).walk():
            bodies = _get_enclosing_bodies(block)
            for value in block.defined_values:
                for name in _get_original_names(value.name or "", names):
                    self._values[ValueKey(bodies, name)].append((value, block))

    def find(self, key: ValueKey) -> tuple[ir.Value, Block] | None:
        for suffix in _SUFFIXES:
            if matches := self._values.get(key._replace(name=key.name + suffix)):
                return matches[0] if len(matches) == 1 else None
        return None


def _get_original_names(name: str, source_names: Container[str | None]) -> Iterator[str]:
    """Yield `name`, and also `name` without the numeric suffix that may have been added to make it unique."""
    yield name
    if name not in source_names and _RENUMBERED.search(name):
        yield _RENUMBERED.sub("", name)
