#!/usr/bin/env python3
"""Measures autoparallel against ONNX Runtime on the unsplit model, on full-size models.

Times vary between runs, so the results are ratios within one run. The peers are interleaved over several rounds, and
each result is the median over the rounds, with the minimum and maximum in brackets.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel import measurement
from examples import greedy_decoding
from scripts.benchmarks import mlp_step
from scripts.benchmarks.harness import (
    UNSPLIT_MEMORY_SCRIPT,
    build_text_feeds,
    compare_memory,
    compare_steps,
    create_split_session,
    create_unsplit_session,
    format_median,
    format_ratio,
    measure_in_subprocess,
    measure_interleaved,
    run_sections,
)
from scripts.fetch_models import fetch_model

LENGTHS = (1, 16, 128, 512)
END_OF_TEXT = 50256

# Each of these runs in a new process, and prints a time in seconds.
TIME_LOAD = """
import sys, time, onnxruntime
start = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""
TIME_PARTITION = """
import sys, time, autoparallel, autoparallel.compiler, autoparallel.ops
start = time.perf_counter()
autoparallel.partition(sys.argv[1], mesh="2x2").save(sys.argv[2])
print(time.perf_counter() - start)
"""


def benchmark_step(model_root: Path, work_directory: Path, rounds: int) -> None:
    """GPT-2 at batch 1: two ranks of one thread, against ONNX Runtime with two threads."""
    model = fetch_model("gpt2", model_root)
    unsplit = create_unsplit_session(model)
    with create_split_session(model, work_directory / "split") as split:
        for length in LENGTHS:
            compare_steps(f"{length} tokens", split, unsplit, build_text_feeds(unsplit, length, 0), rounds)
        compare_steps("1 token after 128", split, unsplit, build_text_feeds(unsplit, 1, 128), rounds)


def benchmark_partition(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Partitioning and saving on 2x2, against ONNX Runtime's load; both in a fresh process, after their imports."""

    def time_partition_call(model: Path) -> float:
        with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
            return measure_in_subprocess(TIME_PARTITION, model, Path(temporary_directory, "out"))

    def time_partition_command(model: Path) -> float:
        command = [Path(sys.executable).with_name("autoparallel"), "partition", model, "--mesh", "2x2"]
        with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
            start = time.perf_counter()
            subprocess.run([*command, "-o", Path(temporary_directory, "out")], check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

    for name in ("minilm", "gpt2", "smollm2"):
        model = fetch_model(name, model_root)
        peers = (time_partition_call, partial(measure_in_subprocess, TIME_LOAD), time_partition_command)
        partition_times, load_times, command = measure_interleaved([partial(peer, model) for peer in peers], rounds)
        times = f"{statistics.median(partition_times):5.2f} s against {statistics.median(load_times):5.2f} s"
        ratio = format_ratio(partition_times, load_times)
        print(f"  {name:<8} {times}   ratio {ratio}   whole command {format_median(command)} s", flush=True)


def benchmark_loop(model_root: Path, work_directory: Path, rounds: int) -> None:
    """GPT-2 in a greedy-decoding Loop: two ranks of one thread, against ONNX Runtime with two threads."""
    model = work_directory / "loop.onnx"
    onnx.save(greedy_decoding.wrap_in_loop(onnx.load(fetch_model("gpt2", model_root)), END_OF_TEXT), model)
    feeds = {"prompt": np.array([[464, 3139, 286, 4881, 318]]), "max_new_tokens": np.array(32)}
    np.savez(work_directory / "in.npz", **feeds)

    # Memory comes first: PSS divides the pages of a file among all processes that map it.
    unsplit_bytes = measure_in_subprocess(UNSPLIT_MEMORY_SCRIPT, model, work_directory / "in.npz")
    with create_split_session(model, work_directory / "loop") as split:
        (tokens,) = split.run(None, feeds)
        compare_memory(
            max(rank["memory"] - rank["idle_memory"] for rank in measurement.get_worker_statuses(split)), unsplit_bytes
        )
        unsplit = create_unsplit_session(model)
        if not np.array_equal(tokens, unsplit.run(None, feeds)[0]):
            sys.exit("The ranks' tokens differ from the unsplit model's, so the timings are invalid.")
        compare_steps(f"{tokens.size - feeds['prompt'].size} tokens", split, unsplit, feeds, rounds)


def benchmark_passes(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A data-parallel training step of 8 layers with one pass on collectives, against the same with none."""
    fused = [("fuse_collectives", 32), ("fuse_collectives", 128)]
    for name, width in [*fused, ("overlap_communication", 512), ("compress_collectives", 512)]:
        model = mlp_step.build(width, layers=8)
        data, parameters = mlp_step.create_inputs(model)
        parts = mlp_step.partition(model, no_passes=["fuse_collectives"])
        (before,) = parts.summary.collectives
        parts.save(work_directory / "without")
        ap.PassManager([ap.new_pass(name)]).apply(parts)
        parts.save(work_directory / "with")
        for backend in ("mpi", "gloo"):
            start = partial(ap.Session, threads=1, backend=backend)
            with start(work_directory / "with") as with_pass, start(work_directory / "without") as without_pass:
                states = [
                    session.tie({f"next_{key}": key for key in parameters}) for session in (with_pass, without_pass)
                ]
                for state in states:
                    state.run(None, data | parameters)
                compare_steps(f"{name}, {width}, {backend}", *states, data, rounds)
        print(f"    {parts.summary.collectives[0]} against {before}")


if __name__ == "__main__":
    run_sections(__doc__, [benchmark_step, benchmark_partition, benchmark_loop, benchmark_passes], rounds=9)
