"""Shared code of the benchmarks: the command line, interleaved timing of peers, and session setup."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil

import autoparallel as ap
from scripts.fetch_models import DEFAULT_DIR

MIB = 2**20

# Prints the memory in bytes that the unsplit model adds to a new process.
UNSPLIT_MEMORY_SCRIPT = """
import sys, numpy, onnxruntime, psutil
idle = psutil.Process().memory_full_info().pss
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, dict(numpy.load(sys.argv[2])))
print(psutil.Process().memory_full_info().pss - idle)
"""


def run_sections(
    description: str,
    functions: Sequence[Callable[..., None]],
    rounds: int,
    extra_options: Sequence[argparse.ArgumentParser] = (),
) -> None:
    """Run the sections that the command line names. The section NAME is the function `benchmark_NAME` in `functions`.

    Each is called with the models' directory, an empty work directory and the number of rounds, and with the options of
    `extra_options` as keywords. Its docstring is printed as its title.
    """
    sections = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    parser = argparse.ArgumentParser(description=description, parents=extra_options)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR, help="where the models are, or are fetched to")
    parser.add_argument("--scratch", type=Path, help="where to write files [default: the temporary directory]")
    parser.add_argument("--rounds", type=parse_positive_int, default=rounds)
    options = vars(parser.parse_args())
    selected, model_root, work_parent, rounds = (options.pop(key) for key in ("sections", "dir", "scratch", "rounds"))
    if unknown := [name for name in selected if name not in sections]:
        parser.error(f"no section '{unknown[0]}'; choose from {', '.join(sections)}")

    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}")
    for name in selected or sections:
        print(f"\n{sections[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(dir=work_parent) as work_directory:
            sections[name](model_root, Path(work_directory), rounds, **options)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def measure_in_subprocess(code: str, *arguments: str | Path, python: str | Path = sys.executable) -> float:
    """Run the Python `code` in a new process, and return the number that it prints."""
    return float(subprocess.run([python, "-c", code, *arguments], check=True, stdout=subprocess.PIPE).stdout)


def measure_interleaved(peers: Sequence[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Return each peer's result in each round. The order is reversed after each round, so no peer always runs first."""
    results: list[list[float]] = [[] for _ in peers]
    schedule = list(zip(peers, results))
    for _ in range(rounds):
        for peer, peer_results in schedule:
            peer_results.append(peer())
        schedule.reverse()
    return results


def format_median(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} [{min(values):.2f}, {max(values):.2f}]"


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return format_median([numerator / denominator for numerator, denominator in zip(numerators, denominators)])


def measure_step_time(session, feeds: dict[str, np.ndarray]) -> float:
    """Return the median step time in milliseconds, over half a second and at least three steps."""
    time.sleep(0.2)  # the other peer's threads spin for a while after their last step
    session.run(None, feeds)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare_steps(label: str, split, unsplit, feeds: dict[str, np.ndarray], rounds: int) -> None:
    split_times, unsplit_times = measure_interleaved(
        [partial(measure_step_time, session, feeds) for session in (split, unsplit)], rounds
    )
    times = f"{statistics.median(split_times):8.1f} ms against {statistics.median(unsplit_times):8.1f} ms"
    print(f"  {label:<28} {times}   ratio {format_ratio(split_times, unsplit_times)}", flush=True)


def read_memory_bytes(process: psutil.Process, field: str) -> int:
    """Return `field` of /proc/PID/status, such as VmRSS, in bytes."""
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition(f"{field}:")[2].split()[0])


def compare_memory(rank_bytes: float, unsplit_bytes: float, label: str = "a rank, PSS above idle") -> None:
    memory = f"{rank_bytes / MIB:7.0f} MiB against {unsplit_bytes / MIB:7.0f} MiB"
    print(f"  {label:<28} {memory}   ratio {rank_bytes / unsplit_bytes:.2f}", flush=True)


def create_unsplit_session(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return onnxruntime.InferenceSession(model, options)


def create_split_session(model: Path | onnx.ModelProto, output_directory: Path):
    ap.partition(model, mesh="tp=2").save(output_directory)
    return ap.Session(output_directory, threads=1)


def _get_head_size(cache) -> int:
    """onnxruntime-genai declares the head size as a symbol. It is 64 in the benchmarked models."""
    return cache.shape[3] if isinstance(cache.shape[3], int) else 64


def build_text_feeds(session: onnxruntime.InferenceSession, length: int, past: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    known = {
        "input_ids": rng.integers(1000, 20000, (1, length)),
        "attention_mask": np.ones((1, past + length), np.int64),
        "token_type_ids": np.zeros((1, length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
    }
    return {
        value.name: known[value.name]
        if value.name in known
        else rng.standard_normal((1, value.shape[1], past, _get_head_size(value)), np.float32)
        for value in session.get_inputs()
    }
