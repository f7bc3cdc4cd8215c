#!/usr/bin/env python3
"""Measures Session.run on two ranks of one thread against ONNX Runtime, JAX and PyTorch DTensor.

The peers are interleaved over several rounds. Each result is the median over the rounds, with the minimum and maximum
in brackets. JAX (`pip install jax`) and DTensor (the extra `gloo`) are measured if they are installed.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import util
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel import measurement
from scripts.benchmarks import peer_models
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
    measure_step_time,
    run_sections,
)
from scripts.fetch_models import fetch_model

STEPS = {1: 15, 16: 15, 128: 5, 512: 3}  # timed in each round, by tokens
SETTLE_SECONDS = 0.2  # the last peer's threads spin for a while
PROMPT_LENGTH, NEW_TOKENS = 128, 32
PRODUCT_NAME = "autoparallel"

type Timer = Callable[[int, int], float]  # from tokens and steps to milliseconds


def create_subprocess_timer(stack: ExitStack, name: str, count: int, work_directory: Path) -> Timer:
    commands = [[sys.executable, peer_models.__file__, name, work_directory, str(rank)] for rank in range(count)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
    for process in processes:
        stack.callback(process.kill)

    def measure(tokens: int, steps: int) -> float:
        for process in processes:
            print(tokens, steps, file=process.stdin, flush=True)
        return max(float(process.stdout.readline()) for process in processes)

    return measure


def create_session_timer(session) -> Timer:
    return lambda tokens, steps: peer_models.measure_median_milliseconds(
        partial(session.run, None, {"x0": peer_models.create_activations(tokens)}), steps
    )


def measure_after_pause(timer: Timer, tokens: int) -> float:
    time.sleep(SETTLE_SECONDS)
    return timer(tokens, STEPS[tokens])


def describe_step_time(session: ap.Session, feeds: dict[str, np.ndarray]) -> str:
    """Return the breakdown of a traced step's time. The last rank to reach a collective does not wait in it."""
    time.sleep(SETTLE_SECONDS)
    fractions = []
    for step in measurement.trace_steps(session, feeds):
        spans = np.array(
            [[end - start for kind, _, start, end in events if kind != "compute"] for events in step.events]
        )
        busy = max(events[-1][3] for events in step.events) - max(events[0][2] for events in step.events)
        duration = step.end - step.start
        fractions.append(
            [1 - busy / duration, spans.min(0).sum() / duration, (spans.mean(0) - spans.min(0)).sum() / duration]
        )
    return "hand-over {:.1%}, collectives {:.1%}, waiting for the slower rank {:.1%}".format(*np.median(fractions, 0))


def benchmark_transformer(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A transformer of 12 layers and width 768 at batch 1: each peer's time, and autoparallel's ratio to it."""
    onnx.save(peer_models.build_onnx_model(), work_directory / "model.onnx")
    with ExitStack() as stack:
        split = stack.enter_context(create_split_session(work_directory / "model.onnx", work_directory / "split"))
        sessions = {
            PRODUCT_NAME: split,
            "ONNX Runtime, 2 threads": create_unsplit_session(work_directory / "model.onnx"),
        }
        start = partial(ap.Session, work_directory / "split", threads=1, executor="segments")
        sessions["segments on MPI"] = stack.enter_context(start())
        if util.find_spec("torch"):
            sessions["segments on Gloo"] = stack.enter_context(start(backend="gloo"))
        timers = {name: create_session_timer(session) for name, session in sessions.items()}
        results = [session.run(None, {"x0": peer_models.create_activations(16)})[0] for session in sessions.values()]
        for title, module, name, count in [("JAX, 2 devices", "jax", "jax", 1), ("DTensor", "torch", "dtensor", 2)]:
            if util.find_spec(module) is None:
                print(f"  {title} is skipped: {module} is not installed")
                continue
            timers[title] = create_subprocess_timer(stack, name, count, work_directory)
            timers[title](16, 0)
            results.append(np.load(work_directory / f"{name}0.npy"))
        if any(np.abs(result - results[1]).max() > 1e-3 * np.abs(results[1]).max() for result in results):
            sys.exit("The peers' results differ, so the timings are invalid.")

        for tokens in STEPS:
            times = dict(
                zip(
                    timers,
                    measure_interleaved(
                        [partial(measure_after_pause, timer, tokens) for timer in timers.values()], rounds
                    ),
                )
            )
            print(f"  {tokens} tokens: {describe_step_time(split, {'x0': peer_models.create_activations(tokens)})}")
            for name, peer_times in times.items():
                ratio_text = "" if name == PRODUCT_NAME else f"   ratio {format_ratio(times[PRODUCT_NAME], peer_times)}"
                print(f"    {name:<24} {format_median(peer_times):>28} ms{ratio_text}", flush=True)


def benchmark_minilm(model_root: Path, work_directory: Path, rounds: int) -> None:
    """MiniLM at batch 1, against ONNX Runtime with two threads."""
    model = fetch_model("minilm", model_root)
    unsplit = create_unsplit_session(model)
    with create_split_session(model, work_directory / "split") as split:
        for tokens in STEPS:
            feeds = build_text_feeds(unsplit, tokens, 0)
            compare_steps(f"{tokens} tokens", split, unsplit, feeds, rounds)
            print(f"    {describe_step_time(split, feeds)}", flush=True)


def benchmark_batches(model_root: Path, work_directory: Path, rounds: int) -> None:
    """MiniLM on 8 rows of 128 tokens, split by rows, against ONNX Runtime with two threads."""
    model = fetch_model("minilm", model_root)
    unsplit = create_unsplit_session(model)
    feeds = {name: row.repeat(8, 0) for name, row in build_text_feeds(unsplit, 128, 0).items()}
    ap.partition(model, mesh="dp=2").save(work_directory / "split")
    with ap.Session(work_directory / "split", threads=1) as split:
        compare_steps("dp=2", split, unsplit, feeds, rounds)


def benchmark_hand_over(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A model of one small op, in microseconds: on two ranks, and in ONNX Runtime itself."""
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), model := work_directory / "model.onnx")
    with create_split_session(model, work_directory / "split") as split:
        feeds = {"x": np.ones(4, np.float32)}
        timers = [partial(measure_step_time, session, feeds) for session in (split, create_unsplit_session(model))]
        print(
            "  "
            + " against ".join(
                format_median([1e3 * milliseconds for milliseconds in times])
                for times in measure_interleaved(timers, rounds)
            )
        )


def benchmark_decoding(model_root: Path, work_directory: Path, rounds: int) -> None:
    """GPT-2, a call for each of 32 greedy tokens after a prompt of 128, against ONNX Runtime with two threads."""
    model = fetch_model("gpt2", model_root)
    unsplit = create_unsplit_session(model)
    names = [value.name.replace("present", "past_key_values") for value in unsplit.get_outputs()]
    texts = set()

    def decode(new_runner: Callable[[], object]) -> float:
        time.sleep(SETTLE_SECONDS)
        runner, feeds, times, text = new_runner(), build_text_feeds(unsplit, PROMPT_LENGTH, 0), [], []
        for length in range(PROMPT_LENGTH, PROMPT_LENGTH + NEW_TOKENS + 1):
            start = time.perf_counter()
            results = runner.run(None, feeds)  # a tied runner returns only the logits
            times.append(time.perf_counter() - start)
            text.append(int(results[0][0, -1].argmax()))
            feeds = dict(
                zip(names[1:], results[1:]), input_ids=np.array([text[-1:]]), position_ids=np.array([[length]])
            )
            feeds["attention_mask"] = np.ones((1, length + 1), np.int64)
        texts.add(tuple(text))
        return 1e3 * statistics.median(times[1:])

    with create_split_session(model, work_directory / "split") as split:
        runners = [partial(split.tie, {"present.*": "past_key_values.*"}), lambda: split, lambda: unsplit]
        tied, fed, unsplit_times = measure_interleaved([partial(decode, runner) for runner in runners], rounds)
    if len(texts) > 1:
        sys.exit("The ranks' tokens differ from the unsplit model's, so the timings are invalid.")
    for label, split_times in (("cache on the ranks", tied), ("cache through the caller", fed)):
        times = f"{statistics.median(split_times):8.1f} ms against {statistics.median(unsplit_times):8.1f} ms"
        print(f"  {label:<28} {times}   ratio {format_ratio(split_times, unsplit_times)}", flush=True)


def benchmark_memory(model_root: Path, work_directory: Path, rounds: int) -> None:
    """GPT-2 after a step on 16 tokens: the PSS of the larger rank and of the unsplit process, above idle."""
    model = fetch_model("gpt2", model_root)
    with create_split_session(model, work_directory / "split") as split:
        feeds = build_text_feeds(split, 16, 0)
        split.run(None, feeds)
        rank_bytes = max(rank["memory"] - rank["idle_memory"] for rank in measurement.get_worker_statuses(split))
    np.savez(work_directory / "in.npz", **feeds)
    compare_memory(rank_bytes, measure_in_subprocess(UNSPLIT_MEMORY_SCRIPT, model, work_directory / "in.npz"))


if __name__ == "__main__":
    run_sections(
        __doc__,
        [
            benchmark_transformer,
            benchmark_minilm,
            benchmark_batches,
            benchmark_hand_over,
            benchmark_decoding,
            benchmark_memory,
        ],
        rounds=9,
    )
