import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from autoparallel.cli import command
from tests.support.pipelines import build_chain
from tests.support.plans import MLP, SPECIAL_NAMES, plan_model, rename_values


@pytest.fixture(autouse=True)
def directory_with_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan_model(MLP, "x=2", "w1=_,x w2=x,_", dims={"B": 2}).save("out")


def run_explain(line):
    return CliRunner().invoke(command, ["explain", *line.split()], catch_exceptions=False)


def test_explain_needs_no_model_or_programs():
    for path in Path("out").iterdir():
        if path.suffix != ".json":
            path.unlink()
    lines = [" ".join(line.split()) for line in run_explain("out").stdout.splitlines()]
    assert "weight _,x w1 f32[32,64]" in lines
    index = lines.index("Collectives AllReduce over x, 256 B: 'p'")
    assert lines[index + 1] == "MatMul 'p' makes it _,_ sum(x); LayerNormalization 'o' needs _,_"
    assert lines[index + 2].startswith("--shard w2=_,x # in place of its annotation, splits its dim 1 over x")
    assert "weight 'w3', 128 B: LayerNormalization needs it whole" in lines


def test_repeated_layers_are_printed_once():
    plan_model(build_chain(9), "dp=2").save("out")
    text = run_explain("out").stdout
    assert "9 alike, each of 3 ops" in text
    assert text.count("MatMul") == 2


def test_json_and_html_can_be_combined():
    (layer,) = json.loads(run_explain("out --json --html plan.html").stdout)["layers"]
    assert [(entry["kind"], entry["bytes"]) for entry in layer["collectives"]] == [("AllReduce", 256)]
    assert Path("plan.html").read_bytes().startswith(b"<!doctype html>")


def test_control_characters_in_names_are_escaped():
    plan_model(rename_values(MLP, SPECIAL_NAMES), "2").save("out")
    text = run_explain("out").stdout
    assert text.replace("\n", "").isprintable()
    assert r"\x1b[2J\x07red\nMesh \u202e$(x) 'q' [bold]" in text
    assert SPECIAL_NAMES["w2"] in [
        entry["name"] for entry in json.loads(run_explain("out --json").stdout)["layers"][0]["layouts"]
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nothing", "Give a directory that `autoparallel partition` wrote"),
        ("out --html no/plan.html", "cannot write the page"),
        ("out --html out", "cannot write the page"),
        ("out --html out/rank0.onnx", "is a file of the partition"),
    ],
)
def test_invalid_arguments_exit_with_2(line, cause):
    result = run_explain(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_plan_of_another_partition_is_rejected():
    plan_model(MLP, "dp=2").save("other")
    Path("other/plan.json").replace("out/plan.json")
    assert "plan.json is damaged, or is from another partition" in run_explain("out").stderr
    assert "plan.json is missing" in run_explain("other").stderr
