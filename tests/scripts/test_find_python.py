import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/find_python"


@pytest.fixture
def bin_directory(tmp_path):
    """A PATH whose `python3` has another version."""
    for program in ("cat", "dirname"):
        (tmp_path / program).symlink_to(shutil.which(program))
    (tmp_path / "python3").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "python3").chmod(0o755)
    return tmp_path


def run_script(bin_directory):
    variables = {"PATH": str(bin_directory), "HOME": str(bin_directory)}
    return subprocess.run([SCRIPT], env=variables, capture_output=True, text=True)


def test_versioned_interpreter_is_found(bin_directory):
    interpreter = bin_directory / f"python3.{sys.version_info.minor}"
    interpreter.symlink_to(sys.executable)
    assert run_script(bin_directory).stdout == f"{interpreter}\n"


def test_missing_interpreter_is_reported_in_one_line(bin_directory):
    result = run_script(bin_directory)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert f"uv python install 3.{sys.version_info.minor}" in line
