import random
from dataclasses import replace

import autoparallel as ap
from autoparallel.rules import registry
from scripts.checks.operators import FAILURES, check_cases
from tests.support.onnx_cases import load_onnx_cases


def find_cases(name):
    return [case for case in load_onnx_cases() if case.name == name]


def test_sampled_onnx_tests_pass_when_split():
    runs = list(check_cases(random.Random(0).sample(load_onnx_cases(), 60), max_splits=1))
    assert [str(run) for run in runs if run.outcome in FAILURES] == []
    assert sum(run.outcome == "kept split" for run in runs) > len(runs) / 2 > 20


def test_every_dim_is_split():
    outcomes = {run.annotation: run.outcome for run in check_cases(find_cases("test_det_nd"))}
    assert outcomes == {"x=x,_,_": "kept split", "x=_,x,_": "gathered", "x=_,_,x": "gathered"}


def test_incorrect_rule_is_detected(monkeypatch):
    rule = replace(ap.get_spmd_rule("ReverseSequence"), describe=lambda op: "t b, _ -> t b")
    monkeypatch.setitem(registry._RULES.entries, ("", "ReverseSequence"), rule)
    assert {run.outcome for run in check_cases(find_cases("test_reversesequence_time"))} & set(FAILURES)


def test_old_opsets_are_converted_or_rejected():
    assert {run.outcome for run in check_cases(find_cases("test_and_bcast3v1d"))} == {"kept split"}
    (run,) = check_cases(find_cases("test_scan_sum"))
    assert run.outcome == "rejected"
    assert "batch dim" in run.detail
