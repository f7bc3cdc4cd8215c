import re
import subprocess
import sys
from pathlib import Path

import onnx

import autoparallel as ap
from autoparallel.partitioner import context
from autoparallel.rules import registry


def test_the_code_in_the_guide_works(monkeypatch):
    monkeypatch.setattr(registry._RULES, "_entries", dict(registry._RULES.entries))
    monkeypatch.setattr(context._DIST_OPS, "_entries", dict(context._DIST_OPS.entries))
    guide = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), {})
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.example": 1]>
        main (float[2,12] a) => (float[2,12] o) { o = com.example.HeadNorm<heads=3>(a) }""")
    parts = ap.partition(model, "x=2", shardings={"a": "_,3:x*4"}, plan="propagate", strict=True)
    assert [node.attributes["heads"].value for part in parts for node in part.main_block] == [2, 1]


def test_the_command_finds_the_rules_of_an_installed_package(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[autoparallel.rules]\nmine = mine\n")
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine.py").write_text("""import autoparallel as ap
ap.register_spmd_rule("Same", domain="mine", shapes=lambda op: op.inputs)(lambda op: "*d -> *d")""")
    text = '<ir_version: 10, opset_import: ["": 21, "mine": 1]> main (float[4] a) => (float[4] o) { o = mine.Same(a) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    command = [
        sys.executable,
        "-c",
        "from autoparallel.cli import main; main()",
        "partition",
        "m.onnx",
        "--mesh",
        "dp=2",
    ]
    result = subprocess.run([*command, "--strict"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
