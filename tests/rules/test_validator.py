"""Runs every registered rule on ONNX's node tests for its op, and on the `SAMPLES` of each module in samples/."""

import random
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

import autoparallel as ap
from autoparallel.rules import registry
from tests.support.onnx_cases import Sample, group_onnx_cases, load_project_samples, to_runnable_sample
from tests.support.validator import validate_rule

WITHOUT_KERNEL = {
    ("ai.autoparallel", "AsyncNetBarrier"),
    ("", "Constant"),
    ("", "Expm1"),
    ("", "GeGLU"),
    ("", "Log1p"),
    ("", "SwiGLU"),
}
"""Ops that no sample can run: the loader makes a Constant an initializer, and ONNX Runtime lacks the others."""


def read_documented_splits():
    """Return, by op, the factors that docs/operators.md lists as splittable."""
    page, splits = (Path(__file__).parents[2] / "docs/operators.md").read_text(), {}
    for domain, table in re.findall(r"^## ([a-z.]+)\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL):
        for op_type, text in re.findall(r"^\| (\w+) \| `(.*?)`", table, re.MULTILINE):
            splits[domain.removeprefix("ai.onnx") and domain, op_type] = set(re.findall(r"\*?[^\W_][\w.]*[+~]?", text))
    return splits


DOCUMENTED_SPLITS = read_documented_splits()


def check_rule(key, all_layouts=False):
    cases = list(group_onnx_cases().get(key, ()))
    random.Random(0).shuffle(cases)
    onnx_samples = filter(None, map(to_runnable_sample, cases))
    samples = [(sample, 2) for sample in islice(onnx_samples, 2)]
    project_samples = [sample for sample in load_project_samples() if sample.key == key]
    # An op with many samples covers the kinds of layout across them, so each sample runs fewer.
    samples += [(sample, 4 if len(project_samples) > 2 else 8) for sample in project_samples]
    assert samples or key in WITHOUT_KERNEL, "add a sample of this op"
    missing = set(DOCUMENTED_SPLITS.get(key, ()) if samples else ())
    for sample, layout_count in samples:
        missing -= validate_rule(sample, None if all_layouts else layout_count)
    while missing and (sample := next(onnx_samples, None)):
        missing -= validate_rule(sample, layout_count=0)
    assert not missing, "docs/operators.md lists these splits, and the rule allows them in no sample"


RULES = {(rule.domain, rule.op_type) for rule in registry.list_spmd_rules()}


@pytest.mark.parametrize("key", sorted(RULES | DOCUMENTED_SPLITS.keys()), ids=lambda key: ".".join(key).lstrip("."))
def test_documented_splits_match_reference(key, request):
    check_rule(key, request.config.getoption("all_layouts"))


@pytest.mark.parametrize("text", [None, "*b m _, *b _ n -> *b m n"], ids=["no rule", "no split of the sum"])
def test_missing_split_is_detected(text, monkeypatch):
    monkeypatch.delitem(registry._RULES.entries, ("", "MatMul"))
    if text:
        rule = ap.SPMDRule("MatMul", "", lambda op: text, frozenset())
        monkeypatch.setitem(registry._RULES.entries, ("", "MatMul"), rule)
    with pytest.raises(AssertionError, match="lists these splits"):
        check_rule(("", "MatMul"))


@pytest.mark.parametrize(
    ("op_type", "options"),
    [("Softmax", {}), ("Relu", {"linear": [[0]]}), ("Neg", {"linear": [[0]], "moves": True})],
    ids=["normalized dim", "linearity", "only moves data"],
)
def test_wrong_rule_is_detected(op_type, options, monkeypatch):
    rule = replace(ap.get_spmd_rule(op_type), describe=lambda op: ap.signature(op, "*d -> *d", **options))
    monkeypatch.setitem(registry._RULES.entries, ("", op_type), rule)
    with pytest.raises(AssertionError):
        validate_rule(Sample.parse(f"(float[4,6] a) => (float[4,6] o) {{ o = {op_type}(a) }}"))
