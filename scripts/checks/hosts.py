#!/usr/bin/env python3
"""Runs a model across two temporary network namespaces, on both backends. Needs Linux and root.

Each namespace simulates a host: it has its own host name and shared memory, and only its own ranks' files of the output
directory. A veth pair connects the namespaces to each other and to nothing else.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from examples import transformer

HOSTS = ("10.0.0.1", "10.0.0.2")
RANKS_PER_HOST = 2
LINK = "veth"
COMMAND = [sys.executable, "-c", "from autoparallel.cli import main; main()"]

# Replaces ssh: `enter [OPTION]... HOST COMMAND...`.
SSH_WRAPPER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts --ipc --mount sh -c \\
    "hostname $host && mount -t tmpfs none /dev/shm && mount --bind {directory}/$host {directory}/split && exec $*"
"""


def prepare_files(work_directory: Path) -> None:
    model = transformer.build()
    feeds = transformer.build_feeds(model, batch=3, length=64)
    np.savez(work_directory / "in.npz", **feeds)
    np.save(work_directory / "logits.npy", onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0])
    ap.partition(model, mesh="tp=4").save(work_directory / "all_ranks")
    (work_directory / "split").mkdir()
    for index, host in enumerate(HOSTS):
        names = {"manifest.json"}
        for rank in range(RANKS_PER_HOST * index, RANKS_PER_HOST * (index + 1)):
            tensors = onnx.load(
                work_directory / "all_ranks" / f"rank{rank}.onnx", load_external_data=False
            ).graph.initializer
            names |= {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
            names |= {f"rank{rank}.onnx", f"rank{rank}.startup.onnx"}
        (work_directory / host).mkdir()
        for name in names:
            shutil.copy(work_directory / "all_ranks" / name, work_directory / host)
    (work_directory / "hosts").write_text("".join(f"{host}:{RANKS_PER_HOST}\n" for host in HOSTS))


def assert_logits_match(work_directory: Path, logits: np.ndarray) -> None:
    np.testing.assert_allclose(logits, np.load(work_directory / "logits.npy"), atol=1e-4)


def run_session(work_directory: Path, backend: str) -> None:
    """On the first host, run session steps, then kill a rank, and then take the link down."""
    feeds = dict(np.load(work_directory / "in.npz"))

    def kill_rank_3() -> None:
        for process in psutil.Process().children(recursive=True):
            if process.cmdline()[3:4] == ["autoparallel.runtime.worker"] and process.environ()["PMI_RANK"] == "3":
                process.kill()

    with ap.Session(work_directory / "split", backend=backend, hostfile=work_directory / "hosts") as session:
        for inject_fault in (kill_rank_3, lambda: subprocess.run(["ip", "link", "set", LINK, "down"], check=True)):
            assert_logits_match(work_directory, session.run(None, feeds)[0])
            inject_fault()
            start = time.monotonic()
            try:
                session.run(None, feeds)
                sys.exit("The step did not fail.")
            except ap.AutoParallelError as error:
                print(f"    after {time.monotonic() - start:.1f} s: {str(error).splitlines()[0]}", flush=True)
    subprocess.run(["ip", "link", "set", LINK, "up"], check=True)


def run_scenarios(work_directory: Path, prefix: str) -> None:
    ssh_wrapper = work_directory / "enter"
    ssh_wrapper.write_text(SSH_WRAPPER.format(prefix=prefix, directory=shlex.quote(str(work_directory))))
    ssh_wrapper.chmod(0o700)
    os.environ.update(HYDRA_LAUNCHER="ssh", HYDRA_LAUNCHER_EXEC=str(ssh_wrapper), UCX_TLS="self,tcp")

    def run_on_hosts(title: str, *commands: list[str | Path]) -> None:
        counter = ["ip", "netns", "exec", prefix + HOSTS[1], "cat", f"/sys/class/net/{LINK}/statistics/tx_bytes"]
        before = int(subprocess.check_output(counter))
        print(f"  {title}", flush=True)
        processes = [
            subprocess.Popen([ssh_wrapper, host, shlex.join(map(str, arguments))])
            for host, arguments in zip(HOSTS, commands)
        ]
        if any([process.wait(300) for process in processes]):  # noqa: C419 - wait for every process
            sys.exit(f"{title} failed.")
        print(f"    {(int(subprocess.check_output(counter)) - before) >> 10} KiB came from the second host", flush=True)

    for backend in ("mpi", "gloo"):
        print(backend)
        files = [work_directory / "split", "--input", work_directory / "in.npz", "--output", work_directory / "out.npz"]
        run = [*COMMAND, "run", *files, "--backend", backend]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--master-addr", HOSTS[0]]
        torchrun += ["--nnodes=2", f"--nproc-per-node={RANKS_PER_HOST}"]
        launchers = {
            "mpi": [[Path(sys.executable).with_name("mpiexec"), "-f", work_directory / "hosts", "-n", "4"]],
            "gloo": [[*torchrun, f"--node-rank={node}"] for node in range(2)],
        }
        for title, commands in {
            "run --hostfile": [[*run, "--hostfile", work_directory / "hosts"]],
            "run under a launcher": [[*launcher, *run] for launcher in launchers[backend]],
        }.items():
            run_on_hosts(title, *commands)
            assert_logits_match(work_directory, np.load(work_directory / "out.npz")["logits"])
            (work_directory / "out.npz").unlink()
        session_command = [sys.executable, Path(__file__).resolve(), "--serve", work_directory, backend]
        run_on_hosts("Session, a killed rank and a cut link", session_command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    if session_arguments := parser.parse_args().serve:
        work_directory, backend = session_arguments
        run_session(Path(work_directory), backend)
        return
    prefix = f"autoparallel-{os.getpid()}-"
    first, second = (prefix + host for host in HOSTS)

    def run_ip(arguments: str) -> None:
        subprocess.run(["ip", *arguments.split()], check=True)

    try:
        run_ip(f"netns add {first}")
        run_ip(f"netns add {second}")
        run_ip(f"-n {first} link add name {LINK} type veth peer name {LINK} netns {second}")
        for host in HOSTS:
            for arguments in (f"address add {host}/24 dev {LINK}", f"link set {LINK} up", "link set lo up"):
                run_ip(f"-n {prefix}{host} {arguments}")
        with tempfile.TemporaryDirectory() as work_directory:
            prepare_files(Path(work_directory))
            run_scenarios(Path(work_directory), prefix)
        time.sleep(10)  # disconnected ranks exit once they detect the failure
        if remaining_pids := b"".join(
            subprocess.check_output(["ip", "netns", "pids", name]) for name in (first, second)
        ).split():
            sys.exit(f"These processes are still running: {list(map(int, remaining_pids))}")
        print("All results match the unsplit model's, and no process is left.")
    finally:
        for name in (first, second):
            subprocess.run(["ip", "netns", "delete", name], check=False)


if __name__ == "__main__":
    main()
