#!/usr/bin/env python3
"""Measures an AdamW step of DistilGPT-2 on 4 rows of 256 tokens, on two ranks of one thread, against PyTorch.

The peers' steps are interleaved. A ratio of times is the median over the rounds, with the minimum and maximum in
brackets. A peak is the larger rank's maximum resident memory above an idle rank's. Each section prints a Markdown
table. It needs the extra `optimum`, 12 GiB of memory and an idle machine with Linux.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel import measurement
from autoparallel.runtime.worker.native.program import PROFILE_VARIABLE
from scripts.benchmarks.harness import MIB, format_ratio, measure_interleaved, read_memory_bytes, run_sections
from scripts.fetch_models import fetch_model

PYTORCH_MODEL = "distilbert/distilgpt2"
BATCH_SIZE, SEQUENCE_LENGTH, LEARNING_RATE = 4, 256, 1e-4
WARM_UP_STEPS = 2  # DistributedDataParallel rebuilds its buckets in the second step
PASSAGES = np.random.default_rng(0).integers(1000, 20000, (BATCH_SIZE, SEQUENCE_LENGTH + 1))
BATCH = {
    "input_ids": PASSAGES[:, :-1],
    "labels": PASSAGES[:, 1:],
    "attention_mask": np.ones((BATCH_SIZE, SEQUENCE_LENGTH), np.int64),
    "position_ids": np.tile(np.arange(SEQUENCE_LENGTH), (BATCH_SIZE, 1)),
}
FIRST_LAYER_NODE, FINAL_NORM_NODE = "/transformer/h.0/ln_1/LayerNormalization", "/transformer/ln_f/LayerNormalization"


@dataclass
class Peer:
    step: Callable[[], float]  # returns the loss
    processes: Sequence[psutil.Process]
    idle_bytes: int
    losses: list[float] = field(default_factory=list)

    def time_step(self) -> float:
        time.sleep(0.2)  # the last peer's ranks spin for a while
        start = time.perf_counter()
        self.losses.append(self.step())
        return time.perf_counter() - start

    def read_bytes_above_idle(self, status_field: str) -> int:
        return max(read_memory_bytes(process, status_field) for process in self.processes) - self.idle_bytes

    @property
    def peak_bytes(self) -> int:
        return self.read_bytes_above_idle("VmHWM")


def partition(model_root: Path, output_directory: Path, mesh: str, **options) -> ap.Parts:
    dims = {"batch_size": BATCH_SIZE, "sequence_length": SEQUENCE_LENGTH, "past_sequence_length": 0}
    parts = ap.partition(
        fetch_model("distilgpt2", model_root), mesh, train="cross-entropy:logits", dims=dims, **options
    )
    parts.save(output_directory)
    return parts


@contextmanager
def start_trainer(output_directory: Path) -> Iterator[tuple[Peer, ap.Trainer]]:
    """The idle memory is a PSS, which is less than the resident memory, so autoparallel's peaks are overestimates."""
    existing = set(psutil.Process().children(recursive=True))
    with ap.Trainer(output_directory, threads=1) as trainer:
        processes = [process for process in psutil.Process().children(recursive=True) if process not in existing]
        idle = min(rank["idle_memory"] for rank in measurement.get_worker_statuses(trainer))
        yield Peer(lambda: trainer.step(BATCH, LEARNING_RATE), processes, idle), trainer


@contextmanager
def start_pytorch(mesh: str, settings: str, work_directory: Path) -> Iterator[Peer]:
    np.savez(work_directory / "batch.npz", **BATCH, rate=LEARNING_RATE)
    command = [
        sys.executable,
        Path(__file__).with_name("training_peers.py"),
        PYTORCH_MODEL,
        mesh,
        settings,
        work_directory,
    ]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks = [stack.enter_context(psutil.Popen([*command, str(rank)], **pipes)) for rank in range(2)]
        for rank in ranks:
            stack.callback(rank.kill)

        def read_responses() -> list[float]:
            return [float(rank.stdout.readline()) for rank in ranks]

        def step() -> float:
            for rank in ranks:
                print(file=rank.stdin, flush=True)
            return statistics.mean(read_responses())

        yield Peer(step, ranks, int(max(read_responses())))


def measure_step_times(peers: Sequence[Peer], rounds: int) -> list[list[float]]:
    timers = [peer.time_step for peer in peers]
    measure_interleaved(timers, WARM_UP_STEPS)
    times = measure_interleaved(timers, rounds)
    if np.ptp([peer.losses for peer in peers], axis=0).max() > 1e-3:
        sys.exit("The peers' losses differ, so the timings are invalid.")
    return times


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def format_mib(byte_count: float) -> str:
    return f"{byte_count / MIB:,.0f} MiB"


def compare_with_pytorch(mesh: str, title: str, model_root: Path, work_directory: Path, rounds: int) -> None:
    summary = partition(model_root, work_directory / "split", mesh).summary
    with (
        start_trainer(work_directory / "split") as (product, _),
        start_pytorch(mesh, "defaults", work_directory) as plain,
        start_pytorch(mesh, "tuned", work_directory) as tuned,
    ):
        product_times, *peer_times = measure_step_times([product, plain, tuned], rounds)
        seconds, peak = statistics.median(product_times), product.peak_bytes
        print_header(f"`{mesh}`", "step", "ours over it", "peak", "ours over it")
        print_row("autoparallel", f"{seconds:.2f} s", "", format_mib(peak), "")
        for name, peer, times in zip([title, "the same, tuned"], [plain, tuned], peer_times):
            memory = format_mib(peer.peak_bytes), f"{peak / peer.peak_bytes:.2f}"
            print_row(name, f"{statistics.median(times):.2f} s", format_ratio(product_times, times), *memory)
    time_ratio, peak_ratio = summary.step_seconds / seconds, summary.peak_bytes / peak
    print(f"\nThe prediction over the measurement is {time_ratio:.2f} for the step, and {peak_ratio:.2f} for the peak.")


def benchmark_data_parallel(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Against DistributedDataParallel on Gloo. Tuned, it has the fused AdamW and `gradient_as_bucket_view`."""
    compare_with_pytorch("dp=2", "DistributedDataParallel", model_root, work_directory, rounds)


def benchmark_tensor_parallel(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Against DTensor on Gloo, with `loss_parallel`. Tuned, it has the fused AdamW."""
    compare_with_pytorch("tp=2", "DTensor", model_root, work_directory, rounds)


def benchmark_buckets(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A step on dp=2 with the pass bucket_gradients, against the same without."""
    partition(model_root, work_directory / "with", "dp=2", passes=["bucket_gradients"])
    partition(model_root, work_directory / "without", "dp=2", no_passes=["bucket_gradients"])
    with start_trainer(work_directory / "with") as (on, _), start_trainer(work_directory / "without") as (off, _):
        times = measure_step_times([on, off], rounds)
    print_header("with", "without", "ratio")
    print_row(*(f"{statistics.median(peer_times):.2f} s" for peer_times in times), format_ratio(*times))


@dataclass(frozen=True)
class Footprint:
    state: int  # the weights, their gradients and AdamW's moments
    activations: int  # saved by the layers for the backward pass
    peak: int
    predicted_peak: int


def measure_footprint(model_root: Path, work_directory: Path, **options) -> Footprint:
    """Measure a rank's memory. ONNX Runtime's profile has the arena's bytes after each node: activations and gradients.

    The weights and moments are outside the arena. They are measured after loading a checkpoint, before any step.
    """
    summary = partition(model_root, work_directory / "split", "dp=2", **options).summary
    profiles, checkpoint = work_directory / "profiles", work_directory.parent / "checkpoint"
    profiling = mock.patch.dict(os.environ, {PROFILE_VARIABLE: str(profiles)})
    with profiling, start_trainer(work_directory / "split") as (peer, trainer):
        if not checkpoint.exists():
            trainer.save(checkpoint)
        trainer.load(checkpoint)
        state_bytes = peer.read_bytes_above_idle("VmRSS")
        for _ in range(WARM_UP_STEPS):
            peer.step()
        peak = peer.peak_bytes
    passes, update = map(read_arena_bytes, sorted(profiles.glob("rank0*")))  # the names sort by start time
    gradients = next(reversed(update.values()))
    return Footprint(
        state_bytes + gradients, passes[FINAL_NORM_NODE] - passes[FIRST_LAYER_NODE], peak, summary.peak_bytes
    )


def read_arena_bytes(profile: Path) -> dict[str, int]:
    """Return the arena's bytes in use after each node of the last step."""
    nodes = (event for event in json.loads(profile.read_text()) if event["cat"] == "Node")
    return {
        node["name"].removesuffix("_kernel_time"): int(node["args"]["mem_bytes_requested_in_use"]) for node in nodes
    }


def benchmark_memory(model_root: Path, work_directory: Path, rounds: int) -> None:
    """What ZeRO-3 and recomputation save on running ranks of dp=2. In brackets is the share of the first row."""
    cases = {"neither": {}, "`--zero 3`": {"zero": 3}, "`--recompute`": {"recompute": True}}
    measured = {
        name: measure_footprint(model_root, work_directory / str(n), **options)
        for n, (name, options) in enumerate(cases.items())
    }
    plain = measured["neither"]
    print_header(
        "", "weights, gradients and moments", "the layers' saved activations", "peak", "predicted peak over it"
    )
    for name, result in measured.items():
        pairs = [(result.state, plain.state), (result.activations, plain.activations), (result.peak, plain.peak)]
        cells = (f"{format_mib(count)} ({count / base:.2f})" for count, base in pairs)
        print_row(name, *cells, f"{result.predicted_peak / result.peak:.2f}")


if __name__ == "__main__":
    run_sections(
        __doc__, [benchmark_data_parallel, benchmark_tensor_parallel, benchmark_buckets, benchmark_memory], rounds=5
    )
