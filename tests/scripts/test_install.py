import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_install_repeats_until_the_op_library_is_built(tmp_path):
    """pip succeeds without a C compiler, and a mock replaces it here."""
    for directory in ("scripts", "autoparallel/native", ".venv/bin"):
        (tmp_path / directory).mkdir(parents=True)
    for name in ("scripts/install", ".python-version", "constraints.txt", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "autoparallel/native/ops.c").touch()
    for name in ("python", "pip", f"python{(ROOT / '.python-version').read_text().strip()}"):
        (tmp_path / ".venv/bin" / name).write_text("#!/bin/sh\necho installed\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def run_install():
        return subprocess.check_output([tmp_path / "scripts/install"], text=True)

    assert [run_install(), run_install()] == ["installed\n"] * 2
    (tmp_path / "autoparallel/native/libautoparallel_ops.so").touch()
    assert run_install() == ""
