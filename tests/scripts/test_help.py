"""No other test runs the benchmarks and the long checks, so this one detects their broken imports."""

import os
import runpy
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
PROGRAMS = [path for path in sorted(SCRIPTS.glob("*/*.py")) if path.read_text().startswith("#!")]


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_script_prints_help(path, monkeypatch, capsys):
    assert os.access(path, os.X_OK)
    monkeypatch.setattr(sys, "argv", [str(path), "--help"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out.startswith("usage:")
