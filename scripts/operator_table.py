#!/usr/bin/env python3
"""Rewrites the tables of docs/operators.md from the registered rules. The text above them is kept."""

import re
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import groupby
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import autoparallel as ap  # noqa: E402
from autoparallel.formats.communication import DOMAIN  # noqa: E402
from autoparallel.ir import Op  # noqa: E402
from autoparallel.ir.op import CONTRIB_DOMAIN  # noqa: E402
from autoparallel.ir.op_schemas import get_contrib_schemas  # noqa: E402
from autoparallel.rules import FactorKind, Signature, get_signature  # noqa: E402
from autoparallel.rules.factors import Operand, RuleFactor  # noqa: E402
from autoparallel.rules.registry import (  # noqa: E402
    get_unsupported_reason,
    list_spmd_rules,
)
from tests.support.onnx_cases import group_onnx_cases, load_project_samples, to_runnable_sample  # noqa: E402
from tests.support.validator import format_split  # noqa: E402

PAGE = ROOT / "docs/operators.md"
MARKER = "<!-- scripts/operator_table.py writes the rest of this page. -->\n"
SHOWN_ATTRIBUTES = ("axis", "batch_axis", "batch_dims", "equation", "perm", "reduction", "transA", "transB")
NO_FACTORS = {  # the ops whose sharding does not come from their rule's factors
    "If": "all that its branches compute",
    "Loop": "all that its body computes, and the carried dims that keep their size",
    "Scan": "all that its body computes; not the scanned dim",
    "Constant": "any dim: it becomes a weight",
    "Shape": "any dim: the result comes from the global shape",
    "Size": "any dim: the result comes from the global shape",
}
GENERATED_REASON = "it is made from a few numbers, so every rank makes it in full and keeps the part that it needs"


def list_operators() -> list[tuple[str, str]]:
    """Return (domain, type) of every op of ONNX and ONNX Runtime, and of every other op that has a rule."""
    known = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    known |= {(CONTRIB_DOMAIN, op_type) for op_type in get_contrib_schemas()}
    known |= {(rule.domain, rule.op_type) for rule in list_spmd_rules()}
    return sorted(key for key in known if key[0] != DOMAIN)


def describe_operator(domain: str, op_type: str) -> tuple[str, str]:
    """Return the op's two table cells: what can be split, and otherwise the reason that nothing can."""
    if not domain and op_type in NO_FACTORS:
        return NO_FACTORS[op_type], ""
    if ap.get_spmd_rule(op_type, domain) is None:
        if reason := get_unsupported_reason(op_type, domain):
            return "", reason
        raise LookupError(f"{op_type} needs a rule, or a reason in autoparallel/ops/replicated.py")
    examples = [(op, get_signature(op)) for op in _find_examples(domain, op_type)]
    if not examples:
        raise LookupError(f"{op_type} needs a sample in tests/rules/samples")
    op, signature = max(examples, key=lambda example: _score_example(example[1]))
    if not _get_shardable_factors(signature):
        return "", signature.unsupported_reason or GENERATED_REASON
    attributes = ", ".join(f"{name}={op.attributes[name]}" for name in SHOWN_ATTRIBUTES if name in op.attributes)
    nontrivial = {
        factor.name
        for _, example_signature in examples
        for factor in _get_shardable_factors(example_signature)
        if factor.size != 1
    }
    trivial = {factor.name for factor in _get_shardable_factors(signature)} - nontrivial
    return f"`{_format_signature(signature, trivial)}`" + (f" with `{attributes}`" if attributes else ""), ""


def _find_examples(domain: str, op_type: str) -> Iterator[Op]:
    cases = sorted(group_onnx_cases().get((domain, op_type), ()), key=lambda case: (len(case.name), case.name))[:8]
    samples = [to_runnable_sample(case, run=lambda model, feeds: None) for case in cases]
    for sample in samples + [sample for sample in load_project_samples() if sample.key == (domain, op_type)]:
        program = ap.load(sample.model)
        if (op := program.facts.ops[program.model.graph[-1]]).type == op_type:
            yield op


def _get_shardable_factors(signature: Signature) -> list[RuleFactor]:
    return [factor for factor in signature.factors if factor.kind != FactorKind.REPLICATED]


def _score_example(signature: Signature) -> tuple[int, ...]:
    """Prefer the most kinds of sharding, then the most operands, the fewest replicated dims and the shortest text."""
    kinds = {(re.sub(r"[.\d]+$", "", factor.name), factor.kind) for factor in _get_shardable_factors(signature)}
    operands = sum(bool(operand and operand.dims) for operand in signature.tensors)
    text = _format_signature(signature)
    return len(kinds), operands, -text.count("_"), -len(text)


def _format_signature(signature: Signature, hidden: Container[str] = ()) -> str:
    def format_factor(index: int) -> str:
        return "_" if signature.factors[index].kind == FactorKind.REPLICATED else format_split(signature.factors[index])

    def format_dim(indices: tuple[int, ...]) -> str:
        visible = [index for index in indices if signature.factors[index].name not in hidden] or indices[:1]
        return f"({' '.join(map(format_factor, visible))})" if len(visible) > 1 else format_factor(visible[0])

    def format_operand(tensor: Operand | None) -> str:
        runs = groupby(map(format_dim, tensor.dims) if tensor else ())
        return " ".join(text if text[0] == "*" else " ".join(run) for text, run in runs) or "-"

    def format_operands(operands: Iterable[Operand | None]) -> str:
        return re.sub(r"(, -)+$", "", ", ".join(map(format_operand, operands))) or "-"

    return f"{format_operands(signature.inputs)} -> {format_operands(signature.outputs)}"


def render_page() -> str:
    rows = defaultdict(list)
    for domain, op_type in list_operators():
        rows[domain or "ai.onnx"].append(f"| {op_type} | {' | '.join(describe_operator(domain, op_type))} |\n")
    header = "| op | what can be split | why nothing can |\n| --- | --- | --- |\n"
    tables = (f"\n## {domain}\n\n{header}{''.join(lines)}" for domain, lines in rows.items())
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(render_page())
