"""Runs pytest with the plugins in tests/support on small test files."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.launching import wait_for_exit

SKIPPING_TESTS = """
import pytest

@pytest.fixture
def tool(): pytest.skip("no tool")
def test_fixture(tool): ...
def test_call(): pytest.importorskip("missing_module")
@pytest.mark.skipif(True, reason="no tool")
def test_marker(): ...
@pytest.mark.needs_privileges
def test_privileges(): pytest.skip("not permitted")
"""
HANGING_TESTS = """
import pathlib, signal, subprocess, pytest

@pytest.fixture
def hanging_setup(): signal.pause()
@pytest.fixture
def hanging_teardown():
    yield
    signal.pause()
def test_setup(hanging_setup): ...
def test_teardown_after_failure(hanging_teardown): assert False
def test_call():
    command = ["sh", "-c", "sleep 600 & echo $$ $! > pids; wait"]
    with subprocess.Popen(command, start_new_session=True):
        signal.pause()
"""


def run_pytest(directory, plugin, *arguments, **environment):
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", "-p", f"tests.support.{plugin}"]
    return subprocess.run(
        [*command, *arguments], cwd=directory, env=os.environ | environment, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize(("ci", "expected"), [("", "5 skipped in"), ("true", "1 failed, 1 skipped, 3 errors in")])
def test_skips_fail_only_in_ci(tmp_path, ci, expected):
    (tmp_path / "test_functions.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('missing_module')")
    output = run_pytest(tmp_path, "skips", "--continue-on-collection-errors", CI=ci)
    assert output.splitlines()[-1].startswith(expected), output


def test_timeout_covers_fixtures_and_kills_descendants(tmp_path):
    (tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    output = run_pytest(tmp_path, "timeouts", "--timeout=1")
    assert output.splitlines()[-1].startswith("2 failed, 2 errors in"), output
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 2
    assert not wait_for_exit([process for process in psutil.process_iter() if process.pid in pids])
