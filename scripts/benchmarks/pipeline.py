#!/usr/bin/env python3
"""Measures the throughput of two pipeline stages with micro-batches against one rank, all with one thread each.

The peers are interleaved over several rounds. Each result is the median over the rounds, with the minimum and maximum
in brackets. It needs two idle cores.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from scripts.benchmarks.harness import (
    format_ratio,
    measure_interleaved,
    measure_step_time,
    parse_positive_int,
    run_sections,
)
from scripts.fetch_models import fetch_model

ENCODERS = ("minilm", "vit")


def build_feeds(session, batch: int, length: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    known = {
        "input_ids": rng.integers(1000, 20000, (batch, length)),
        "attention_mask": np.ones((batch, length), np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }
    return {
        value.name: known[value.name]
        if value.name in known
        else rng.standard_normal((batch, *value.shape[1:]), np.float32)
        for value in session.get_inputs()
    }


def benchmark_throughput(
    model_root: Path, work_directory: Path, rounds: int, encoder: str, batch: int, length: int
) -> None:
    """An encoder on pp=2, with and without micro-batches, against one rank."""
    print(f"{encoder} at batch {batch}", flush=True)
    model = fetch_model(encoder, model_root)
    with ExitStack() as stack:

        def start_session(name: str, parts) -> ap.Session:
            parts.save(work_directory / name)
            return stack.enter_context(ap.Session(work_directory / name, threads=1))

        single_rank = start_session("single", ap.partition(model, "pp=1"))
        feeds = build_feeds(single_rank, batch, length)
        shapes = (zip(value.shape, feeds[value.name].shape) for value in single_rank.get_inputs())
        dims = {name: size for shape in shapes for name, size in shape if isinstance(name, str)}
        parts = ap.partition(model, "pp=2", objective="throughput", dims=dims)
        print(parts.summary, flush=True)
        peers = {
            "pp=2, in micro-batches": start_session("micro_batches", parts),
            "pp=2, whole steps": start_session(
                "one_batch", ap.partition(model, "pp=2", objective="throughput", dims=dims, micro_batches=1)
            ),
        }
        expected = single_rank.run(None, feeds)
        for session in peers.values():
            for actual, reference in zip(session.run(None, feeds), expected):
                if not np.allclose(actual, reference, rtol=0, atol=1e-4 * np.abs(reference).max()):
                    sys.exit("The pipeline's outputs differ from those of one rank, so the timings are invalid.")
        baseline, *times = measure_interleaved(
            [partial(measure_step_time, session, feeds) for session in (single_rank, *peers.values())], rounds
        )
    print(f"\n  {'one rank':<24} {1e3 * batch / statistics.median(baseline):7.1f} rows/s")
    for label, peer_times in zip(peers, times):
        rate = 1e3 * batch / statistics.median(peer_times)
        print(f"  {label:<24} {rate:7.1f} rows/s   ratio {format_ratio(baseline, peer_times)}", flush=True)


if __name__ == "__main__":
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--model", dest="encoder", choices=ENCODERS, default=ENCODERS[0])
    options.add_argument("--batch", type=parse_positive_int, default=16)
    options.add_argument("--length", type=parse_positive_int, default=128, help="tokens in a row of text")
    run_sections(__doc__, [benchmark_throughput], rounds=5, extra_options=[options])
