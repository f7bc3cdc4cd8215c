"""Exports run under mpiexec, in processes that do not import autoparallel."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

import autoparallel as ap
from autoparallel.cli import command
from autoparallel.exporting import export as export_module
from autoparallel.exporting import export_ranks
from examples import transformer
from examples.greedy_decoding import wrap_in_loop
from tests.exporting.runners import assert_matches_reference, run_under_mpiexec
from tests.support.graphs import assert_same, make_random_feeds, parse_test_model, run_reference_model
from tests.support.launching import run_with_launcher
from tests.support.plans import plan_model

ROOT = Path(__file__).parents[2]
ENCODER = """(int64[B,S] input_ids, int64[B,S] attention_mask, int64[B,S] token_type_ids,
              float[50,16] words, float[2,16] wtypes, float[16,64] w1, float[64,16] w2) => (float[B,S,16] hidden)
    <int64[1] last = {2}> {
    e = Gather(words, input_ids)  t = Gather(wtypes, token_type_ids)  x = Add(e, t)
    u = MatMul(x, w1)  r = Relu(u)  h = MatMul(r, w2)
    m = Cast<to=1>(attention_mask)  mask = Unsqueeze(m, last)  hidden = Mul(h, mask) }"""


def assert_runs_under_mpiexec(directory, model, parts, all_feeds):
    parts.save(directory / "parts")
    size = export_ranks(directory / "parts", directory / "out")
    shutil.rmtree(directory / "parts")
    for actual, feeds in zip(run_under_mpiexec(directory / "out", size, all_feeds), all_feeds, strict=True):
        assert_matches_reference(actual, model, feeds)


def test_a_transformer_with_a_cache(tmp_path):
    model = transformer.build(cache=True, layers=1)
    all_feeds = [transformer.build_feeds(model, batch=batch) for batch in (3, 1)]
    assert_runs_under_mpiexec(tmp_path, model, ap.partition(model, "2x2"), all_feeds)


def test_a_loop_through_two_stages(tmp_path):
    model = wrap_in_loop(transformer.build(width=32, vocabulary=41, positions=16, cache=True), stop_token=40)
    all_feeds = [{"prompt": np.array([[1, 2, 3], [4, 5, 6]]), "max_new_tokens": np.array(n)} for n in (4, 0)]
    assert_runs_under_mpiexec(tmp_path, model, ap.partition(model, "pp=2"), all_feeds)


def test_ragged_and_empty_shards_that_interleave_at_opset_11(tmp_path):
    model = parse_test_model("(float[B,12] a, bool[B] b) => (float[B,12] o, bool[B] n) { o = Neg(a)  n = Not(b) }", 11)
    parts = plan_model(model, "x=3", "a=_,3*2:x*2 b=x")
    assert_runs_under_mpiexec(tmp_path, model, parts, [make_random_feeds(model, B=rows) for rows in (4, 1, 0)])


@pytest.mark.parametrize(
    "files", [path.parent for path in ROOT.glob("tests/stored/*/folder")], ids=lambda path: path.name
)
def test_stored_output_of_every_version_exports(tmp_path, files):
    size = export_ranks(files / "folder", tmp_path)
    (actual,) = run_under_mpiexec(tmp_path, size, [dict(np.load(files / "in.npz"))])
    assert_same(actual["o"], np.load(files / "out.npz")["o"])


def test_the_example_in_c(tmp_path):
    headers, compiler = os.environ.get("ONNXRUNTIME_INCLUDE"), shutil.which("cc")
    if not headers or not compiler:
        pytest.skip("it needs a C compiler, and ONNXRUNTIME_INCLUDE to name the directory of onnxruntime_c_api.h")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)  # the name that the loader looks for
    program, flags = tmp_path / "run_export", ["-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(
        [compiler, *flags, "-I", headers, ROOT / "examples/run_export.c", library, "-o", program], check=True
    )
    ap.partition(model := parse_test_model(ENCODER), "2x2").save(tmp_path / "parts")
    export_ranks(tmp_path / "parts", tmp_path / "out")

    result = run_with_launcher("mpi", 4, [program, tmp_path / "out", "1,49,7", "0,2,30", "5,5,5"])
    assert result.returncode == 0, result.stderr
    title, *rows = result.stdout.splitlines()
    ids = np.array([[1, 49, 7], [0, 2, 30], [5, 5, 5]])
    expected = run_reference_model(
        model, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    )
    assert title == "hidden 3 3 16"
    assert_same(np.loadtxt(rows, np.float32).reshape(3, 3, 16), expected["hidden"])


def get_export_error(directory, *options):
    result = CliRunner().invoke(command, ["export", str(directory / "parts"), "-o", str(directory / "out"), *options])
    assert result.exit_code == 2 and not (directory / "out").exists()
    return result.stderr


def test_unsupported_message_type_is_rejected(tmp_path):
    text = """(float[4,8] x, float[8,8] w0, float[8,8] w1) => (string[4,8] s) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  s = Cast<to=8>(b) }"""
    plan_model(text, "pp=2").save(tmp_path / "parts")
    assert "string" in get_export_error(tmp_path)


def test_missing_library_error_has_hint(tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "find_library", lambda: None)
    assert "Install a C compiler" in get_export_error(tmp_path)


def test_stages_reject_backend_option(tmp_path):
    assert "takes no --backend" in get_export_error(tmp_path, "--stages", "--backend", "nccl")
