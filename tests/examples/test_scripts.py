"""Runs the self-checking examples as subprocesses."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("demo", "Weights per rank"),
        ("control_flow", "= Broadcast("),
        ("own_pass", "weight %merged: f32[16,8] @_,tp"),
    ],
)
def test_example_matches_unsplit_model(name, expected_text):
    result = subprocess.run([sys.executable, f"examples/{name}.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert expected_text in result.stdout
