#!/usr/bin/env python3
"""Measures models whose activations are larger than their weights, on two ranks against ONNX Runtime with two threads.

Activation memory is the peak that steps add to a process's resident memory. Run it on an idle machine, on Linux.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from examples import transformer
from scripts.benchmarks.graphs import build_vae_decoder
from scripts.benchmarks.harness import (
    build_text_feeds,
    compare_memory,
    compare_steps,
    create_unsplit_session,
    read_memory_bytes,
    run_sections,
)
from scripts.fetch_models import fetch_model


def measure_added_memory(processes: list[psutil.Process], session, small_feeds, feeds) -> int:
    """Return the most bytes that two steps add to one of `processes`, after a small step has paged in the weights."""
    session.run(None, small_feeds)
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before = [read_memory_bytes(process, "VmRSS") for process in processes]
    for _ in range(2):
        session.run(None, feeds)
    return max(read_memory_bytes(process, "VmHWM") - start for process, start in zip(processes, before))


def compare_with_unsplit(model: Path, parts, make_feeds, work_directory: Path, rounds: int) -> None:
    parts.save(work_directory / "out")
    print(f"  {'; '.join(map(str, parts.summary.collectives))}")
    unsplit = create_unsplit_session(model)
    small_feeds, feeds = make_feeds(unsplit)
    unsplit_bytes = measure_added_memory([psutil.Process()], unsplit, small_feeds, feeds)
    with ap.Session(work_directory / "out", threads=1) as session:
        rank_bytes = measure_added_memory(psutil.Process().children(recursive=True), session, small_feeds, feeds)
        compare_memory(rank_bytes, unsplit_bytes, "activations")
        compare_steps("a step", session, unsplit, feeds, rounds)


def benchmark_vae(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Stable Diffusion's VAE decoder with random weights, for an image of 256 x 256, on x=2."""
    onnx.save(build_vae_decoder(), model := work_directory / "vae.onnx")
    latents = [{"latent": np.random.default_rng(0).standard_normal((1, 4, side, side), "f")} for side in (2, 32)]
    parts = ap.partition(model, "x=2", dims={"height": 32, "width": 32})
    compare_with_unsplit(model, parts, lambda session: latents, work_directory, rounds)


def benchmark_prefill(model_root: Path, work_directory: Path, rounds: int) -> None:
    """GPT-2 on a prompt of 1,024 tokens, on tp=2."""
    model = fetch_model("gpt2", model_root)
    parts = ap.partition(model, "tp=2", dims={"sequence_length": 1024, "past_sequence_length": 0})
    compare_with_unsplit(
        model,
        parts,
        lambda session: [build_text_feeds(session, tokens, 0) for tokens in (2, 1024)],
        work_directory,
        rounds,
    )


def benchmark_long_prefill(model_root: Path, work_directory: Path, rounds: int) -> None:
    """The example decoder with 4 layers of width 512, on a prompt of 4,096 tokens, on tp=2."""
    decoder = transformer.build(layers=4, width=512, heads=8, positions=4096, rotary=True, gated=True)
    onnx.save(decoder, model := work_directory / "decoder.onnx")
    parts = ap.partition(model, "tp=2", dims={"sequence_length": 4096})
    compare_with_unsplit(
        model,
        parts,
        lambda session: [transformer.build_feeds(decoder, 1, tokens) for tokens in (2, 4096)],
        work_directory,
        rounds,
    )


if __name__ == "__main__":
    run_sections(__doc__, [benchmark_vae, benchmark_prefill, benchmark_long_prefill], rounds=3)
