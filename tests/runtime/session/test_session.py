import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import numpy as np
import psutil
import pytest

from autoparallel import measurement, runtime
from autoparallel.errors import AutoParallelError, InputError
from autoparallel.runtime import Session
from tests.support.launching import find_workers, get_descendants, require_backend
from tests.support.programs import (
    assert_same,
    compute_mlp_reference,
    make_numbers,
    parse_program,
    run_reference,
    write_mlp,
    write_output_directory,
)


def check_step(session, batch):
    ids = np.arange(batch) % 10
    assert_same(session.run(None, {"ids": ids}), list(compute_mlp_reference(ids).values()))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    before = get_descendants()
    with Session(write_mlp(tmp_path_factory.mktemp("mlp"), dp=2)) as session:
        yield session, find_workers(get_descendants() - before)


def test_one_session_serves_every_batch(running):
    for batch in (1, 3, 5000, 2):
        check_step(running[0], batch)


def test_results_outlive_the_next_step(running):
    first = running[0].run(["rows", "y"], {"ids": np.array([1, 2])})
    running[0].run(["rows", "y"], {"ids": np.array([3, 4, 5])})
    assert_same(first, [np.array([2]), compute_mlp_reference(np.array([1, 2]))["y"]])


def test_session_describes_the_global_inputs_and_outputs(running):
    assert [(i.name, i.type, i.shape) for i in running[0].get_inputs()] == [("ids", "tensor(int64)", ["B"])]
    assert [o.type for o in running[0].get_outputs()] == ["tensor(float)", "tensor(float)", "tensor(int64)"]


def test_a_bad_feed_leaves_the_ranks_running(running):
    session, ranks = running
    with pytest.raises(InputError, match="float32"):
        session.run(None, {"ids": make_numbers(2)})
    check_step(session, 2)
    assert all(process.is_running() for process in ranks.values())


def test_each_thread_gets_its_own_outputs(running):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: check_step(running[0], batch), range(1, 21)))


def test_idle_ranks_sleep_and_listen_on_no_port(running):
    ranks = running[1].values()
    assert len(ranks) == 4
    while any(process.status() != psutil.STATUS_SLEEPING for process in ranks):
        time.sleep(0.01)
    assert not any(process.net_connections("inet") for process in ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory maps")
def test_shared_memory_has_no_name_that_could_outlive_the_ranks(running):
    mapped = [entry.path for process in running[1].values() for entry in process.memory_maps()]
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]
    assert not [path for path in mapped if path.startswith("/SYSV")]  # the user's group could attach it by its id


@pytest.mark.skipif(sys.platform != "linux", reason="reads affinities")
def test_two_sessions_run_at_once_and_pin_ranks_only_if_asked(tmp_path):
    cores, before = os.sched_getaffinity(0), get_descendants()
    with Session(write_mlp(tmp_path)) as pinned:
        first = get_descendants() - before
        with Session(tmp_path, pin=False, provider="cpu") as unpinned, ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda session: [check_step(session, batch) for batch in range(1, 9)], [pinned, unpinned]))
            core_sets = [set(rank.cpu_affinity()) for rank in find_workers(first).values()]
            assert all(
                set(p.cpu_affinity()) == cores for p in find_workers(get_descendants() - before - first).values()
            )
    assert core_sets[0] | core_sets[1] == cores
    assert len(cores) == 1 or not core_sets[0] & core_sets[1]


def test_gloo_gives_the_same_results_and_listens_only_on_loopback(tmp_path):
    require_backend("gloo")
    before = get_descendants()
    with Session(write_mlp(tmp_path), backend="gloo") as session:
        for batch in (1, 5000):
            check_step(session, batch)
        ranks = find_workers(get_descendants() - before).values()
        assert {connection.laddr.ip for process in ranks for connection in process.net_connections("inet")} == {
            "127.0.0.1"
        }
    assert get_descendants() == before


def test_a_missing_provider_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no provider 'quantum'"):
        Session(write_mlp(tmp_path, tp=1), provider="quantum")


@pytest.mark.skipif(sys.platform != "linux", reason="needs PSS")
def test_a_weight_that_segments_share_is_in_memory_once(tmp_path):
    text = """g (bool c, float[4,2048] x) => (float[4,2048] y) {{
        y = If(c) <then_branch = t () => (float[4,2048] a) {{ p = MatMul(x, w) a = {0}(p) }},
                   else_branch = e () => (float[4,2048] b) {{
                       n = Neg(x)
                       q = If(c) <then_branch = t2 () => (float[4,2048] q1) {{ q1 = Identity(n) }},
                                  else_branch = e2 () => (float[4,2048] q2) {{ q2 = MatMul(n, w) }}>
                       b = {0}(q)
                   }}>
    }}"""
    w, x = make_numbers(2048, 2048), make_numbers(4, 2048)
    inputs = [("c", "bool", (), ""), ("x", "float32", (4, 2048), "_,_")]
    main = parse_program(text.format('@AllReduce<group=[0], op="sum">'), w=w)
    write_output_directory(tmp_path, [main], inputs, [("y", "float32", (4, 2048), "_,_")])
    before = get_descendants()
    with Session(tmp_path, executor="segments") as session:
        for condition in (True, False):
            feeds = {"c": np.array(condition), "x": x}
            assert_same(
                session.run(None, feeds)[0], run_reference(parse_program(text.format("Identity"), w=w), feeds)["y"]
            )
        maps = [entry for entry in find_workers(get_descendants() - before)[0].memory_maps() if "weights" in entry.path]
    # Both branches read mapped pages, and they are the same pages.
    assert sum(entry.rss for entry in maps) >= 1.9 * w.nbytes
    assert sum(entry.pss for entry in maps) <= 1.2 * w.nbytes


def test_weight_shared_by_native_branches_is_in_memory_once(tmp_path):
    text = """g (bool c, float[1,4096] x) => (float[1,4096] y) {
        y = If(c) <then_branch = t () => (float[1,4096] a) { a = MatMul(x, w) },
                   else_branch = e () => (float[1,4096] b) { n = Neg(x) b = MatMul(n, w) }>
    }"""
    w, row = make_numbers(4096, 4096), ("float32", (1, 4096), "_,_")
    write_output_directory(tmp_path, [parse_program(text, w=w)], [("c", "bool", (), ""), ("x", *row)], [("y", *row)])
    with Session(tmp_path, executor="native") as session:
        for condition in (True, False):
            session.run(None, {"c": condition, "x": w[:1]})
        (rank,) = measurement.get_worker_statuses(session)
    assert rank["memory"] - rank["idle_memory"] < 1.5 * w.nbytes


def test_error_names_the_damaged_program(tmp_path):
    (write_mlp(tmp_path) / "rank1.onnx").write_bytes(b"not a model")
    before = get_descendants()
    with pytest.raises(InputError, match=r"^\S*rank1\.onnx is damaged"):
        Session(tmp_path)
    assert get_descendants() == before


def test_custom_op_libraries_reach_onnx_runtime(tmp_path):
    library = tmp_path / "ops.so"
    library.write_text("not a library")
    with pytest.raises(AutoParallelError, match=r"Rank 0 failed: .*ops\.so"):
        Session(write_mlp(tmp_path / "mlp", tp=1), custom_ops=[library])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ucx"}, "Choose from: mpi"),
        ({"provider": "./libno.so"}, "libno.so does not exist"),
        ({"provider": ["cpu"]}, "provider must be"),
        ({"provider_options": {"use_tf32": 0}}, "CPU takes no option"),
        ({"threads": 0}, "at least 1"),
        ({"custom_ops": ["no.so"]}, "no.so"),
        ({"timeout": 0}, "timeout must be"),
        ({"hostfile": "no.hosts"}, "no.hosts"),
        ({"launcher": "srun -n 2"}, "list of arguments"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Session(write_mlp(tmp_path), **options)


def test_missing_mpi_error_names_the_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    with pytest.raises(AutoParallelError, match="pip install mpi4py mpich"):
        Session(write_mlp(tmp_path))


def test_ranks_that_cannot_start_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHOME", os.fspath(tmp_path))
    with pytest.raises(AutoParallelError, match="The ranks did not start"):
        Session(write_mlp(tmp_path))


def test_every_name_of_the_facade_resolves():
    assert all(getattr(runtime, name) for name in runtime.__all__)


def test_client_imports_without_posix_modules():
    script = "import os, sys, onnx, onnxruntime, subprocess, concurrent.futures.thread; del os.register_at_fork; "
    script += "sys.modules.update(fcntl=None, resource=None); from autoparallel.runtime import Session, run_in_process"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_runtime_imports_neither_mpi_nor_the_compiler():
    script = "import sys; from autoparallel.runtime import Session, run_in_process; "
    script += "from autoparallel.runtime.worker import __main__, worker; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"mpi4py", "torch", "onnx_ir", "sympy", "autoparallel.ir"} & set(loaded)
