"""Finds the inputs that share one batch dim, although they name it with a placeholder such as `None`."""

from collections import defaultdict

from autoparallel.ir import Op, Program
from autoparallel.ir.dims import is_placeholder, mark_dim_shared
from autoparallel.ops.elementwise import BROADCASTING_OPS
from autoparallel.sharding.sizes import get_symbols


def share_batch_names(program: Program) -> None:
    """Treat a placeholder as one shared dim if it occurs only as a first dim and the model combines those rows.

    Such dims can differ only by broadcasting from 1. `Session` then rejects that input, and the batch can be sharded.
    """
    facts = program.facts
    symbols_by_name: dict[str, set[str]] = defaultdict(set)
    for symbol, name in facts.declared_names.items():
        if is_placeholder(name):
            symbols_by_name[name].add(symbol)
    for name, name_symbols in symbols_by_name.items():
        are_first_dims = all(facts.symbol_origins[symbol][1] == 0 for symbol in name_symbols)
        groups = map(_get_row_symbols, facts.ops.values())
        if len(name_symbols) > 1 and are_first_dims and _are_connected(name_symbols, list(groups)):
            mark_dim_shared(program.model, name)
            program.invalidate_facts()


def _get_row_symbols(op: Op) -> set[str]:
    """Return the symbols in the first dims of the operands that `op` combines row by row."""
    shapes = [info.shape for info in op.inputs if info and info.shape]
    rank = max(map(len, shapes), default=0)
    joins_columns = op.type == "Concat" and op.attributes.get("axis") not in (0, -rank)
    if op.type not in BROADCASTING_OPS and not joins_columns:
        return set()
    return {symbol for shape in shapes if len(shape) == rank for symbol in get_symbols(shape[0])}


def _are_connected(required: set[str], groups: list[set[str]]) -> bool:
    """Return True if a chain of overlapping `groups` connects all symbols in `required`."""
    reached = {min(required)}
    while added := {symbol for group in groups if group & reached for symbol in group & required} - reached:
        reached |= added
    return reached == required
