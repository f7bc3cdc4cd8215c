#!/usr/bin/env python3
"""The runtime's checks that take too long, or too much memory, for the test suite. Run it from the repository."""

import argparse
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import autoparallel as ap
from autoparallel.errors import InputError, RankDiedError

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tests.runtime.collectives import conformance
from tests.runtime.session.test_state import TIES, write_cache_model
from tests.support.graphs import run_reference_model
from tests.support.launching import find_workers, get_descendants, run_with_launcher
from tests.support.programs import assert_same, compute_mlp_reference, parse_program, write_mlp, write_output_directory
from tests.support.sessions import LOOKUP_MODEL

HUGE_BYTE_COUNT = 2**31 + 2**20
MIB = 2**20


def check_starts(backend: str, work_directory: Path, count: int = 200) -> str:
    """Repeated starts and stops leak no process, descriptor, temporary file or shared memory."""
    output_directory, ids = write_mlp(work_directory / "mlp"), np.arange(3)
    expected = list(compute_mlp_reference(ids).values())
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=work_directory)
    descriptor_count, mapped = psutil.Process().num_fds(), set()
    try:
        for _ in range(count):
            with ap.Session(output_directory, backend=backend) as session:
                assert_same(session.run(None, {"ids": ids}), expected)
                mapped |= {entry.path for rank in psutil.Process().children(True) for entry in rank.memory_maps()}
            assert not psutil.Process().children(recursive=True)
        assert not os.listdir(tempfile.tempdir)
    finally:
        tempfile.tempdir = None
        del os.environ["TMPDIR"]
    assert psutil.Process().num_fds() == descriptor_count
    assert not [path for path in mapped if path.startswith("/dev/shm") and os.path.exists(path)]
    return f"{count} starts"


def check_steps(backend: str, work_directory: Path, count: int = 10_000) -> str:
    """Memory stays constant over steps with changing shapes, while states are created and freed."""
    with ap.Session(write_cache_model(work_directory), backend=backend) as session:
        readings = []
        for step in range(count + count // 10):
            feeds = {"id": [step % 10]}
            if step % 50 == 0:
                state = session.tie(TIES)
                feeds |= {"past.rows": np.ones((step // 50, 3), "f4"), "past.constant": np.ones(1000, "f4")}
            assert state.run(["seen"], feeds)[0] == step // 50 + step % 50
            if step in (count // 10, count + count // 10 - 1):
                ranks = psutil.Process().children(recursive=True)
                readings.append(np.array([process.memory_full_info().uss for process in [psutil.Process(), *ranks]]))
    growth = (readings[1] - readings[0]).max() / MIB
    assert growth < 2, f"a process grew by {growth:.1f} MiB"
    return f"{count} steps, max growth {growth:.2f} MiB"


class Client:
    """Sends a seeded mix of requests. Each carries a unique number, which its response must repeat."""

    def __init__(self, session: ap.Session, table: np.ndarray, seed: int) -> None:
        self._session, self._table, self._rng = session, table, random.Random(seed)
        self._state, self._expected_state = session.tie({"more": "seen"}), None

    def send_request(self, number: int) -> str:
        """Return the request's outcome. Raise on a wrong response, an unexpected error or a two-minute timeout."""
        senders = {
            self._send_blocking: 45,
            self._send_async: 25,
            self._send_stateful: 20,
            self._send_and_cancel: 5,
            self._send_malformed: 5,
        }
        (send,) = self._rng.choices(list(senders), list(senders.values()))
        rows = [self._rng.randrange(8) for _ in range(self._rng.randint(1, 3))]
        feeds = {"i": np.array(rows), "seen": np.full((len(rows), self._rng.randint(1, 2)), number, "f4")}
        try:
            (self._send_failing if number % 5000 == 4999 else send)(feeds)
        except ap.AutoParallelError as error:
            assert isinstance(error, RankDiedError) or "held this state" in str(error), error
            self._expected_state = None
            return "failed on a killed rank" if isinstance(error, RankDiedError) else "lost their state"
        return "correct"

    def _assert_outputs(self, outputs: list[np.ndarray], rows: np.ndarray, seen: np.ndarray) -> None:
        np.testing.assert_allclose(outputs[0], self._table[rows], atol=1e-5)
        assert_same(outputs[1][:, :-1], seen)

    def _send_blocking(self, feeds: dict) -> None:
        self._assert_outputs(self._session.run(None, feeds), feeds["i"], feeds["seen"])

    def _send_async(self, feeds: dict) -> None:
        self._assert_outputs(self._session.run_async(None, feeds).result(120), feeds["i"], feeds["seen"])

    def _send_and_cancel(self, feeds: dict) -> None:
        self._session.run_async(None, feeds).cancel()

    def _send_malformed(self, feeds: dict) -> None:
        with suppress(InputError):
            self._session.run(None, feeds | {"seen": feeds["seen"][0]})
            raise AssertionError("a malformed request was answered")

    def _send_failing(self, feeds: dict) -> None:
        error = self._session.run_async(None, feeds | {"i": feeds["i"] + 99}).exception(120)
        assert "out of data bounds" in str(error) or isinstance(error, RankDiedError), error

    def _send_stateful(self, feeds: dict) -> None:
        if self._expected_state is None or self._expected_state.shape[1] > 20:
            self._expected_state = feeds["seen"]
        else:
            row_indices = [self._rng.randrange(len(self._expected_state)) for _ in feeds["i"]]
            self._state.select(row_indices)
            self._expected_state, feeds = self._expected_state[row_indices], {"i": feeds["i"]}
        outputs = self._state.run(["o", "more"], feeds)
        self._assert_outputs(outputs, feeds["i"], self._expected_state)
        self._expected_state = outputs[1]


def check_clients(backend: str, work_directory: Path, count: int = 50_000, threads: int = 32, kills: int = 10) -> str:
    """Mixed requests on `pp=2,dp=2` with merging, while ranks are killed. The last fifth has no kills."""
    ap.partition(LOOKUP_MODEL, "pp=2,dp=2", cuts="g", ties={"more": "seen"}).save(work_directory)
    table = run_reference_model(LOOKUP_MODEL, {"i": np.arange(8), "seen": np.zeros((8, 0), "f4")})["o"]
    numbers, lock, readings, caller = iter(range(count)), threading.Lock(), {}, psutil.Process()
    kill_phase_end = count * 4 // 5

    def kill_or_measure(number: int) -> None:
        with suppress(psutil.Error, IndexError):  # the ranks may be restarting
            if number < kill_phase_end and number % (kill_phase_end // kills) == kill_phase_end // kills // 2:
                random.choice(list(find_workers(get_descendants()).values())).kill()
            if number in (count // 10, kill_phase_end + 1000, count - 1000):
                readings[number] = [
                    process.memory_full_info().uss for process in (caller, *find_workers(get_descendants()).values())
                ]

    def run_client(seed: int) -> Counter:
        client, outcomes = Client(session, table, seed), Counter()
        while True:
            with lock:
                if (number := next(numbers, None)) is None:
                    return outcomes
            kill_or_measure(number)
            outcomes[client.send_request(number)] += 1

    with ap.Session(work_directory, backend=backend, max_batch=8) as session, ThreadPoolExecutor(threads) as pool:
        outcomes = sum(pool.map(run_client, range(threads)), Counter())
        restarts = session.executor.restart_count
    early, late, last = readings.values()
    growth = (last[0] - early[0]) / MIB, (max(last[1:]) - max(late[1:])) / MIB
    assert outcomes.total() == count and max(growth) < 4, f"the caller and a rank grew by {growth} MiB"
    outcome_text = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
    return f"{outcome_text}; {restarts} restarts; the caller grew by {growth[0]:.1f} MiB, and a rank by {growth[1]:.1f}"


def exchange_huge_messages(group: ap.ProcessGroup) -> None:
    x = np.zeros(HUGE_BYTE_COUNT, np.uint8)
    x[[0, 2**31, -1]] = 1 + group.rank

    def read_markers(array: np.ndarray) -> list[int]:
        assert array.size == HUGE_BYTE_COUNT and np.count_nonzero(array) == 3
        return array[[0, 2**31, -1]].tolist()

    assert read_markers(group.all_reduce(x).wait()) == [3] * 3
    assert read_markers(group.broadcast(x, 1).wait()) == [2] * 3


def check_huge(backend: str, work_directory: Path) -> str:
    """Messages, feeds and results of more than 2^31 bytes. It needs about 14 GB of memory."""
    result = run_with_launcher(backend, 2, [sys.executable, __file__, "--as-rank", backend], timeout=900)
    assert result.returncode == 0, result.stderr
    spec = ("x", "uint8", ("N",), "_")
    write_output_directory(work_directory, [parse_program("g (uint8[n] x) => (uint8[n] x) {}")], [spec], [spec])
    x = np.zeros(HUGE_BYTE_COUNT, np.uint8)
    x[-1] = 7
    with ap.Session(work_directory, backend=backend) as session:
        assert session.run(None, {"x": x})[0][[0, -1]].tolist() == [0, 7]
    return f"{HUGE_BYTE_COUNT} bytes"


def check_conform(backend: str, work_directory: Path) -> str:
    """The conformance suite at every world size."""
    for size in range(1, 6):
        result = run_with_launcher(backend, size, [sys.executable, conformance.__file__, backend])
        assert result.stdout.split()[2:] == [str(rank) for rank in range(size)], result.stderr
    return "1 to 5 ranks"


def check_idle(backend: str, work_directory: Path) -> str:
    """An idle session uses almost no CPU time."""
    with ap.Session(write_mlp(work_directory), threads=2, backend=backend) as session:
        session.run(None, {"ids": [1]})
        time.sleep(2)
        ranks = psutil.Process().children(recursive=True)
        before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
        time.sleep(5)
        load = (sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before) / 5
    assert load < 0.02, f"{load:.1%} of a core"
    return f"{load:.1%} of a core"


def main() -> None:
    checks = {
        check.__name__.removeprefix("check_"): check
        for check in (check_starts, check_steps, check_clients, check_huge, check_conform, check_idle)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(checks)}")
    parser.add_argument("--backend", action="append", choices=["mpi", "gloo"], help="default: both")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        with ap.ProcessGroup.join(arguments.as_rank) as group:
            exchange_huge_messages(group)
        return
    if unknown := [name for name in arguments.checks if name not in checks]:
        parser.error(f"no check '{unknown[0]}'; choose from {', '.join(checks)}")
    for backend in arguments.backend or ["mpi", "gloo"]:
        for name in arguments.checks or checks:
            start = time.monotonic()
            with tempfile.TemporaryDirectory() as work_directory:
                outcome = checks[name](backend, Path(work_directory))
            print(f"{backend} {name}: passed, {outcome} ({time.monotonic() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
