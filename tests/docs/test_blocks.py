"""Runs the fenced blocks of every page on small models. CONTRIBUTING.md says how to add one."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from examples import transformer
from tests.docs.pages import PAGES, ROOT, find_commands, read_blocks
from tests.support.graphs import run_reference_model
from tests.support.language_models import write_language_model
from tests.support.launching import build_launcher_command

PRELUDES = Path(__file__).with_name("preludes")
PARSE_ONLY = {"calibrate", "serve", "--hostfile", "--cluster", "--cut", "--provider"}
QUICK_OPTIONS = {"bench": ["--seconds", "0.1"], "train": ["--steps", "2"]}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that any page can use."""
    directory, model = tmp_path_factory.mktemp("inputs"), transformer.build(cache=True, layers=1, width=32)
    onnx.save(model, directory / "model.onnx")
    ap.partition(model, "2x2").save(directory / "model.2x2")
    np.savez(directory / "in.npz", **(feeds := transformer.build_feeds(model)))
    np.savez(directory / "out.npz", **run_reference_model(model, feeds))

    trainable = transformer.build(layers=1, width=16)
    trainable.graph.input.pop()  # position_ids
    trainable.graph.node.insert(0, onnx.parser.parse_node("position_ids = Identity(attention_mask)"))
    onnx.save(trainable, directory / "gpt2.onnx")
    ids = np.arange(40).reshape(8, 5)
    np.savez(directory / "data.npz", input_ids=ids, attention_mask=np.ones_like(ids), labels=ids + 1)
    write_language_model(directory / "smollm2")
    return directory


def parse_command(arguments):
    """Checks the options and the number of arguments, and the values that are not paths."""
    subcommand = command.commands[arguments[0]]
    context = click.Context(subcommand)
    values, extra_arguments, parameters = subcommand.make_parser(context).parse_args(arguments[1:])
    assert not extra_arguments, shlex.join(arguments)
    for parameter in parameters:
        if isinstance(parameter, click.Option) and not isinstance(parameter.type, click.Path):
            parameter.type_cast_value(context, values[parameter.name])


def run_command(arguments):
    result = CliRunner().invoke(command, arguments + QUICK_OPTIONS.get(arguments[0], []), catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(arguments)}\n{result.output}"


def check_commands(block):
    """Commands that need a launcher, another host, a device or a missing file are only parsed."""
    for launcher_prefix, arguments in find_commands(block.text.replace(".models/minilm/", "")):
        parse_command(arguments)
        paths = [Path(argument) for argument in arguments[1:3] if not argument.startswith("-")]
        is_runnable = not launcher_prefix and PARSE_ONLY.isdisjoint(arguments) and all(map(Path.exists, paths))
        if block.language == "sh" and is_runnable:
            run_command(arguments)


def check_toml(block):
    """The block must be a cluster file or a shardings file."""
    Path("block.toml").write_text(block.text)
    is_cluster = "format_version" in tomllib.loads(block.text)
    options = ["--cluster" if is_cluster else "--shardings", "block.toml"]
    run_command(["partition", "model.onnx", "--mesh", "2x2", "--plan-only", *options])


def run_python(page, blocks):
    """Runs the page's prelude and `blocks` in one namespace, in a new process because they register ops and passes."""
    sources = [(str(page), "\n" * block.line_offset + block.text) for block in blocks]
    if (prelude := PRELUDES / f"{page.stem}.py").exists():
        sources.insert(0, (str(prelude), prelude.read_text()))
    script = ["import autoparallel as ap", *(f"exec(compile({text!r}, {path!r}, 'exec'))" for path, text in sources)]
    launch = build_launcher_command("mpi", 2) if any("ProcessGroup.join(" in block.text for block in blocks) else []
    Path("run_blocks.py").write_text("\n".join(script))
    subprocess.run([*launch, sys.executable, "run_blocks.py"], stdin=subprocess.DEVNULL, check=True)


def check_blocks(page):
    blocks = read_blocks(page)
    python_blocks = [block for block in blocks if block.language == "python"]
    for block in blocks:
        match block.language:
            case "python":
                if block is python_blocks[-1]:
                    run_python(page, python_blocks)
            case "json":
                json.loads(block.text)
            case "toml":
                check_toml(block)
            case "sh" | "text" | "":
                check_commands(block)
            case _:
                pytest.fail(f"{page.name}:{block.line_offset}: no check exists for language {block.language!r}")


@pytest.fixture(autouse=True)
def set_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("UCX_TLS", "self,sm")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_blocks(page) and page.stem != "tutorial"], ids=lambda page: page.stem
)
def test_blocks_run(page, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    check_blocks(page)


def test_tutorial_runs_in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/tutorial.md"
    _, script, *arguments = read_blocks(page)[0].text.split()
    subprocess.run([sys.executable, ROOT / script, *arguments], check=True)
    check_blocks(page)
    assert {"out.npz", "plan.html", "replicated-embedding", "decoding"} <= {path.name for path in tmp_path.iterdir()}
