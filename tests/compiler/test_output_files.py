"""An output directory is written atomically, and a damaged file in it is rejected by name."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.compiler.output_files import ALIGNMENT
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.manifest import Manifest
from autoparallel.runtime import run_in_process
from autoparallel.runtime.executor import executor
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model
from tests.support.kills import make_rename_trigger, run_and_kill

MLP = """(float[B,300] x, float[300,50] w1, float[50,300] w2, float[300] wb) => (float[B,300] y) {
    h = MatMul(x, w1)  a = Relu(h)  z = MatMul(a, w2)  y = Add(z, wb)
}"""
SHARDINGS = {"w1": "_,tp", "w2": "tp,_", "wb": "_"}


def partition_mlp(mesh="2x2", **weights):
    return ap.partition(parse_test_model(MLP, **weights), mesh, shardings=SHARDINGS)


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def output_directory(tmp_path):
    partition_mlp().save(tmp_path / "out")
    (tmp_path / "out" / "notes.txt").write_text("the user's own")
    return tmp_path / "out"


def test_shards_are_written_once_and_aligned(output_directory):
    files = Manifest.read(output_directory).files
    assert sorted(file.ranks for name, file in files.items() if name.endswith(".data")) == [
        (0, 1, 2, 3),
        (0, 2),
        (1, 3),
    ]
    stored = sum(file.bytes for name, file in files.items() if name.endswith(".data"))
    assert stored < (2 * 300 * 50 + 300) * 4 + 2 * ALIGNMENT
    for rank in range(4):
        weights = onnx.load(output_directory / f"rank{rank}.onnx", load_external_data=False).graph.initializer
        locations = [onnx.external_data_helper.ExternalDataInfo(weight) for weight in weights if weight.external_data]
        assert len(locations) == 3
        assert all(
            location.offset % ALIGNMENT == 0 and rank in files[location.location].ranks for location in locations
        )


def test_output_bytes_do_not_depend_on_external_data(output_directory, tmp_path):
    onnx.save(parse_test_model(MLP), tmp_path / "m.onnx")
    onnx.save(parse_test_model(MLP), tmp_path / "e.onnx", save_as_external_data=True)
    before = read_tree(output_directory)
    for name in ("m.onnx", "e.onnx"):
        ap.partition(tmp_path / name, "2x2", shardings=SHARDINGS).save(output_directory)
        assert read_tree(output_directory) == before


def test_smaller_output_replaces_only_previous_output(output_directory, tmp_path):
    partition_mlp("2").save(output_directory)
    partition_mlp("2").save(tmp_path / "fresh")
    assert read_tree(output_directory) == {**read_tree(tmp_path / "fresh"), "notes.txt": b"the user's own"}


@pytest.mark.parametrize("name", ["rank0.onnx", "manifest.json"])
def test_user_file_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} already exists"):
        partition_mlp().save(tmp_path)
    assert read_tree(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize(("max_file_bytes", "target"), [(0, "out"), (1000, "new/deep"), (40000, "out")])
def test_failed_write_changes_nothing(output_directory, tmp_path, max_file_bytes, target):
    """A file size limit fails a write as a full disk does, and needs no separate file system."""
    parts, before, original_limit = partition_mlp("2"), read_tree(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, original_limit[1]))
    try:
        with pytest.raises(AutoParallelError, match=r"cannot write the directory .*File too large"):
            parts.save(tmp_path / target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("is_done", [False, True])
def test_interrupt_at_any_step_changes_nothing(output_directory, monkeypatch, is_done):
    parts, before, remaining = partition_mlp("2"), read_tree(output_directory), [0]

    def make_interruptible(action):
        def run_step(*arguments, **options):
            remaining[0] -= 1
            is_last = not remaining[0]
            if is_done or not is_last:
                action(*arguments, **options)
            if is_last:
                raise KeyboardInterrupt

        return run_step

    for name in ("rename", "write_bytes"):
        monkeypatch.setattr(Path, name, make_interruptible(getattr(Path, name)))
    for steps in count(1):
        remaining[0] = steps
        try:
            parts.save(output_directory, progress=make_interruptible(len))
            break
        except KeyboardInterrupt:
            assert read_tree(output_directory) == before
    assert steps > 25 and Manifest.read(output_directory).mesh.size == 2


SIGNAL_DURING_WRITE = """
import os, sys
from autoparallel import cli
from autoparallel.compiler import output_files
number = sys.argv.pop()
output_files._serialize_program = lambda *_: os.kill(os.getpid(), int(number)) or b""
cli.main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signal_leaves_previous_output_intact(output_directory, tmp_path, signal_number):
    onnx.save(parse_test_model(MLP), tmp_path / "m.onnx")
    before, arguments = (
        read_tree(output_directory),
        ["partition", tmp_path / "m.onnx", "--mesh", "2", "-o", output_directory],
    )
    result = subprocess.run(
        [sys.executable, "-c", SIGNAL_DURING_WRITE, *arguments, str(int(signal_number))], capture_output=True
    )
    assert result.returncode in (128 + signal_number, -signal_number) and b"Traceback" not in result.stderr
    if signal_number == signal.SIGKILL:  # only the next writer can clean up
        assert read_tree(output_directory).items() > before.items()
        partition_mlp().save(output_directory)
    assert read_tree(output_directory) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("last_rename", "arguments"),
    [
        ("out/rank1.onnx", "explain out"),
        ("ready/rank1.onnx", "run out --input in.npz --output out.npz"),
        ("ready/manifest.json", "verify m.onnx out"),
        ("ready/plan.json", "export out -o exported"),
        ("out/rank1.onnx", "partition m.onnx --mesh 2 -o out"),
    ],
)
def test_each_command_recovers_from_kill_during_renames(
    output_directory, tmp_path, monkeypatch, last_rename, arguments
):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_test_model(MLP), "m.onnx")
    np.savez("in.npz", **make_random_feeds(parse_test_model(MLP), B=2))
    parts = partition_mlp("2")
    assert run_and_kill(lambda: parts.save(output_directory), make_rename_trigger(last_rename))
    assert not (output_directory / "manifest.json").exists()
    result = CliRunner().invoke(command, arguments.split())
    assert result.exit_code == 0, result.output
    (manifest := Manifest.read(output_directory)).check_contents(output_directory)
    assert read_tree(output_directory).keys() == {*manifest.files, "manifest.json", "notes.txt"}


def replace_with_other_weights(path):
    partition_mlp(w1=np.ones((300, 50))).save(other := path.parent.parent / "other")
    shutil.copy(other / path.name, path)


def link_outside_directory(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


def write_newer_version(path):
    path.write_text(json.dumps({"format_version": 4, "all else": "is different"}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights0.data", Path.unlink, "is missing"),
        ("weights0.data", lambda path: path.write_bytes(path.read_bytes()[:-1]), "is damaged"),
        ("weights0.data", replace_with_other_weights, "from another partition"),
        ("weights0.data", link_outside_directory, "outside the directory"),
        ("rank1.onnx", lambda path: shutil.copy(path.with_name("rank0.onnx"), path), "from another partition"),
        ("rank3.startup.onnx", lambda path: path.write_bytes(path.read_bytes()[::-1]), "checksum differs"),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:200]), "is damaged"),
        ("manifest.json", write_newer_version, "format version 4"),
    ],
)
def test_damaged_output_is_rejected_before_workers_start(
    output_directory, tmp_path, monkeypatch, name, damage, message
):
    monkeypatch.setattr(executor, "SocketConnections", lambda *_: pytest.fail("the ranks started"))
    np.savez(tmp_path / "in.npz", **make_random_feeds(parse_test_model(MLP), B=2))
    damage(output_directory / name)
    arguments = ["run", output_directory, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    result = CliRunner().invoke(command, list(map(str, arguments)))
    assert result.exit_code == 2 and name in result.stderr and message in result.stderr


def test_remote_rank_checks_only_files_it_reads(output_directory):
    replace_with_other_weights(output_directory / "weights0.data")
    manifest = Manifest.read(output_directory, require_files=False)
    manifest.check_contents(output_directory, 1)
    with pytest.raises(InputError, match=r"weights0\.data is damaged"):
        manifest.check_contents(output_directory, 2)


def test_output_of_symlinks_in_hub_cache_runs(output_directory, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(output_directory.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    feeds = make_random_feeds(parse_test_model(MLP), B=3)
    assert_same(run_in_process(output_directory, feeds)["y"], run_reference_model(parse_test_model(MLP), feeds)["y"])


def test_parts_keep_their_plan_when_the_context_is_annotated_further(tmp_path):
    model = parse_test_model(MLP)
    parts = ap.partition(model, 2, shardings=SHARDINGS, plan="propagate")
    parts.context.shard("x", "tp,_")
    parts.save(tmp_path)
    feeds = {"x": np.ones((4, 300), np.float32)}
    assert_same(run_in_process(tmp_path, feeds)["y"], run_reference_model(model, feeds)["y"])
