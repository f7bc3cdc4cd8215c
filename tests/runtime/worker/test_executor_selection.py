import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import autoparallel as ap
from autoparallel import measurement
from autoparallel.errors import InputError
from autoparallel.native import LIBRARY_VARIABLE
from tests.support import builds
from tests.support.programs import assert_same, compute_mlp_reference, parse_program, write_mlp, write_output_directory

IDS = np.arange(3)


def get_executors(session):
    return {rank["executor"] for rank in measurement.get_worker_statuses(session)}


@pytest.mark.parametrize(("requested", "used"), [(None, "native"), ("segments", "segments")])
def test_native_is_the_default(tmp_path, requested, used):
    with warnings.catch_warnings(action="error"), ap.Session(write_mlp(tmp_path), executor=requested) as session:
        assert get_executors(session) == {used}
        assert_same(session.run(None, {"ids": IDS}), list(compute_mlp_reference(IDS).values()))


def test_missing_library_warns_once_and_uses_segments(tmp_path, monkeypatch):
    monkeypatch.setenv(LIBRARY_VARIABLE, str(tmp_path / "absent.so"))
    np.savez(tmp_path / "in.npz", ids=IDS)
    arguments = ["run", write_mlp(tmp_path / "mlp"), "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    result = subprocess.run(
        [Path(sys.executable).with_name("autoparallel"), *arguments], capture_output=True, text=True
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith("Warning: The ranks run in segments")
    assert_same(dict(np.load(tmp_path / "out.npz")), compute_mlp_reference(IDS))
    with pytest.raises(InputError, match="cannot run this output directory: the op library was not built"):
        ap.Session(tmp_path / "mlp", executor="native")


def test_one_unsupported_rank_moves_all_to_segments(tmp_path):
    summed = 'y = @AllReduce<group=[0,1], op="sum">(x)'
    of_text = "<string[1] text> { text = Cast<to=8>(x) copy = @Broadcast<group=[1], root=1>(text)"
    mains = [parse_program(f"g (float[1] x) => (float[1] y) {start} {summed} }}") for start in ("{", of_text)]
    write_output_directory(tmp_path, mains, [("x", "float32", (1,), "_")], [("y", "float32", (1,), "_")])
    with pytest.warns(UserWarning, match="Broadcast 'copy' moves a tensor of string"), ap.Session(tmp_path) as session:
        assert get_executors(session) == {"segments"}
        assert_same(session.run(None, {"x": [2]}), [np.float32([4])])


@pytest.mark.parametrize(("backend", "executor"), [("gloo", "native"), ("nccl", "segments"), ("mpi", "fast")])
def test_invalid_executor_is_rejected(tmp_path, backend, executor):
    with pytest.raises(InputError, match="executor"):
        ap.Session(write_mlp(tmp_path), backend=backend, executor=executor)


def test_nccl_needs_the_provider_that_its_ops_are_registered_for(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="nccl needs CUDAExecutionProvider, not CPUExecutionProvider"):
        ap.Session(write_mlp(tmp_path), backend="nccl", provider="cpu")
    for name, value in builds.build_with_nccl_mock().items():
        monkeypatch.setenv(name, value)
    with ap.Session(tmp_path, backend="nccl", provider="cpu") as session:
        assert_same(session.run(None, {"ids": IDS}), list(compute_mlp_reference(IDS).values()))
