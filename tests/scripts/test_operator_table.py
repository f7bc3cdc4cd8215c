import pytest

from autoparallel.rules import get_spmd_rule, registry
from autoparallel.rules.registry import get_unsupported_reason
from scripts import operator_table


def test_page_is_current_and_fills_one_column_per_op():
    page = operator_table.render_page()
    assert page == operator_table.PAGE.read_text(), "run scripts/operator_table.py"
    rows = [line.split("|")[1:-1] for line in page.partition(operator_table.MARKER)[2].splitlines() if line[:1] == "|"]
    filled = [op.strip() for op, split, reason in rows if bool(split.strip()) != bool(reason.strip())]
    assert filled == [op_type for _, op_type in operator_table.list_operators()]


def test_op_without_rule_or_reason_is_an_error(monkeypatch):
    monkeypatch.delitem(registry._RULES.entries, ("", "Det"))
    with pytest.raises(LookupError, match="Det needs a rule, or a reason"):
        operator_table.describe_operator("", "Det")


def test_no_op_has_both_a_rule_and_a_reason():
    assert not [
        op
        for domain, op in operator_table.list_operators()
        if get_spmd_rule(op, domain) and get_unsupported_reason(op, domain)
    ]
