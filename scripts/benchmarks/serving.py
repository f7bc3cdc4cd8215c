#!/usr/bin/env python3
"""Measures throughput under load against the best configuration of ONNX Runtime on the same two cores."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import autoparallel as ap

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from scripts.benchmarks.harness import (
    build_text_feeds,
    format_ratio,
    measure_interleaved,
    run_sections,
)
from scripts.fetch_models import fetch_model

CLIENT_COUNT = 8
DURATION_SECONDS = 2


def measure_throughput(session, feeds: dict[str, np.ndarray], client_count: int) -> float:
    """Return the requests per second of `client_count` threads, each with one request in flight."""

    def run_client(end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            session.run(None, feeds)
            count += 1
        return count

    time.sleep(0.2)
    start = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        total = sum(pool.map(run_client, [start + DURATION_SECONDS] * client_count))
    return total / (time.perf_counter() - start)


def benchmark_clients(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Eight clients of one row on MiniLM, in requests per second. ONNX Runtime has one thread per call."""
    model, options = fetch_model("minilm", model_root), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    unsplit = onnxruntime.InferenceSession(model, options)
    for mesh in ("dp=2", "pp=2"):
        ap.partition(model, mesh=mesh, objective="throughput").save(work_directory / mesh)
    for tokens, mesh, max_batch in (
        (128, "dp=2", 1),
        (128, "pp=2", 1),
        (16, "dp=2", 1),
        (16, "dp=2", 8),
        (16, "pp=2", 8),
    ):
        feeds = build_text_feeds(unsplit, tokens, 0)
        with ap.Session(work_directory / mesh, max_batch=max_batch) as split:
            # With one client per core, ONNX Runtime never switches between calls.
            peers = [(split, CLIENT_COUNT), (unsplit, CLIENT_COUNT), (unsplit, 2)]
            split_rates, *unsplit_rates = measure_interleaved(
                [partial(measure_throughput, session, feeds, n) for session, n in peers], rounds
            )
        best_rates = max(unsplit_rates, key=statistics.median)
        label = f"{tokens} tokens, {mesh}, max_batch={max_batch}"
        rates = f"{statistics.median(split_rates):6.1f} against {statistics.median(best_rates):6.1f}"
        print(f"  {label:<32} {rates}   ratio {format_ratio(split_rates, best_rates)}", flush=True)


if __name__ == "__main__":
    run_sections(__doc__, [benchmark_clients], rounds=5)
