"""Finds the conditions and trip counts that are bit-identical on all ranks, and therefore need no broadcast."""

from collections.abc import Mapping

import onnx_ir as ir

from autoparallel.ir.block import is_control_flow
from autoparallel.ir.control_flow import iter_body_input_sources, iter_output_sources
from autoparallel.ir.inference import Facts
from autoparallel.partitioner.builder.nodes import Operands
from autoparallel.plan import Plan
from autoparallel.rules.traits import is_random
from autoparallel.sharding.sizes import get_symbols


def is_identical_on_all_ranks(plan: Plan, condition: ir.Value) -> bool:
    """Return True if `condition` derives from replicated inputs, constants and input sizes by integer ops alone.

    Floating-point results never qualify: they differ between ranks if kernels are fused differently or CPUs differ.
    """
    owners = {block.graph: block.owner for block in plan.program.blocks}
    stages = set(plan.get_stages(condition))
    visited, pending = {condition}, [condition]
    while pending:
        value = pending.pop()
        is_replicated = not any(layout and layout.axes for layout in (plan.produced.get(value), plan.values.get(value)))
        is_on_all_stages = stages <= set(plan.get_stages(value) or stages)
        sources = _get_dependencies(value, plan.program.facts, owners)
        if sources is None or not (is_replicated and is_on_all_stages):
            return False
        pending += [source for source in dict.fromkeys(sources) if source and source not in visited]
        visited.update(pending)
    return True


def _get_dependencies(value: ir.Value, facts: Facts, owners: Mapping[ir.Graph, ir.Node | None]) -> Operands | None:
    """Return the values that must be identical on all ranks for `value` to be, or None if it may differ regardless."""
    node, info = value.producer(), facts.infos[value]
    if node is None:
        # Initializers and model inputs are identical. An input of a loop body is if all its sources are.
        loop = owners[value.graph] if value.graph and value.const_value is None else None
        return list(iter_body_input_sources(loop, value)) if loop else []
    if info.dtype is None or info.dtype.is_floating_point() or node.domain or is_random(facts.ops[node]):
        return None
    if is_control_flow(node):
        return list(iter_output_sources(node, value))
    if node.op_type in ("Shape", "Size"):
        input_symbols = facts.declared_names.keys()
        follows_from_inputs = info.contents is not None and all(get_symbols(n) <= input_symbols for n in info.contents)
        return [] if follows_from_inputs else None
    return node.inputs
