"""Workers load only the output directory that the session has validated."""

import shutil

import numpy as np
import psutil
import pytest

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import Session
from autoparallel.runtime.executor import executor
from tests.support.launching import RUN_COMMAND, build_launcher_command, get_descendants, run_with_launcher
from tests.support.programs import assert_same, compute_mlp_reference, write_mlp

pytestmark = pytest.mark.usefixtures("loopback")


def repartition(directory):
    shutil.rmtree(directory)
    write_mlp(directory, tp=1, dp=2)


def corrupt_weight(directory):
    (directory / "1.data").write_bytes((directory / "1.data").read_bytes()[::-1])


@pytest.mark.parametrize("has_launcher", [False, True])
def test_ranks_restart_only_on_the_directory_that_the_session_opened(tmp_path, has_launcher):
    original = write_mlp(tmp_path / "original")
    directory, feeds = shutil.copytree(original, tmp_path / "out"), {"ids": np.arange(3)}
    with Session(directory, launcher=build_launcher_command("mpi", 2) if has_launcher else None) as session:
        psutil.Process(session.executor._supervisor.connections._processes._children[0].pid).children()[0].kill()
        with pytest.raises(AutoParallelError, match="died"):
            session.run(None, feeds)
        for change, message in ((corrupt_weight, r"1\.data is damaged"), (repartition, "has changed since")):
            change(directory)
            with pytest.raises(InputError, match=message):
                session.run(None, feeds)
        shutil.copytree(original, directory, dirs_exist_ok=True)
        assert_same(session.run(None, feeds), list(compute_mlp_reference(feeds["ids"]).values()))


@pytest.mark.parametrize(
    ("change", "has_launcher", "message"),
    [
        (corrupt_weight, False, r"1\.data changed while"),
        (repartition, False, "changed while"),
        (repartition, True, "holds another partition"),
    ],
)
def test_a_change_between_the_check_and_the_load_is_rejected(tmp_path, monkeypatch, change, has_launcher, message):
    start, before = executor.SocketConnections, get_descendants()
    monkeypatch.setattr(executor, "SocketConnections", lambda *arguments: change(tmp_path / "out") or start(*arguments))
    with pytest.raises(InputError, match=message):
        Session(write_mlp(tmp_path / "out"), launcher=build_launcher_command("mpi", 2) if has_launcher else None)
    assert get_descendants() == before


def test_weights_overwritten_under_running_ranks_are_rejected(tmp_path):
    output_directory, feeds = write_mlp(tmp_path / "out"), {"ids": np.arange(3)}
    with Session(output_directory) as session:
        (output_directory / "1.data").touch()
        assert_same(session.run(None, feeds), list(compute_mlp_reference(feeds["ids"]).values()))
        corrupt_weight(output_directory)
        with pytest.raises(AutoParallelError, match=r"1\.data is damaged"):
            session.run(None, feeds)


def test_hosts_that_hold_different_partitions_are_rejected(tmp_path):
    write_mlp(tmp_path / "host0")
    write_mlp(tmp_path / "host1", tp=1, dp=2)
    np.savez(tmp_path / "in.npz", ids=np.arange(3))
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    result = run_with_launcher("mpi", 2, ["sh", "-c", 'exec "$@" "$0/host$PMI_RANK"', tmp_path, *RUN_COMMAND, *files])
    assert result.returncode != 0 and "holds another partition" in result.stderr
