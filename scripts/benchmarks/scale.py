#!/usr/bin/env python3
"""Measures how `partition` scales with a model's size in bytes, with its layer count and with the rank count.

Each result comes from a new process. The models are generated decoders with random weights. They take up to 7 GiB
under --scratch.
"""

import json
import math
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from examples.transformer import Config, _DecoderBuilder
from scripts.benchmarks.harness import MIB, run_sections

GIB = 2**30

# Runs the command, and prints a `Cost`. The high-water mark counts mapped pages; `ru_maxrss` would count the parent's.
MEASURE = r"""
import contextlib, io, json, re, sys, time
import autoparallel.compiler, autoparallel.ops, rich.console
from autoparallel.cli import command

def read_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])

idle, start, cpu = read_peak(), time.perf_counter(), time.process_time()
with contextlib.redirect_stdout(io.StringIO()) as summary:
    if status := command(["partition", *sys.argv[1:], "--json"], standalone_mode=False):
        sys.exit(status)
mesh = json.loads(summary.getvalue())["mesh"]
print(json.dumps([time.perf_counter() - start, time.process_time() - cpu, read_peak(), read_peak() - idle, mesh]))
"""


class Cost(NamedTuple):
    seconds: float  # this, `cpu_seconds` and `growth` exclude the imports
    cpu_seconds: float
    peak: int
    growth: int
    mesh: str


def measure_partition(model: Path, *options: str) -> Cost:
    output_directory = model.with_name("out")
    command = [sys.executable, "-c", MEASURE, model, "-o", output_directory, *options]
    cost = Cost(*json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    shutil.rmtree(output_directory, ignore_errors=True)
    return cost


def write_decoder(path: Path, **options: int) -> int:
    """Write a decoder without holding any whole weight in memory. Return the size of its external data in bytes."""
    noise = np.random.default_rng(0).normal(0, 0.02, MIB).astype(np.float32).tobytes()
    with open(path.with_suffix(".data"), "wb") as data:

        class StreamingBuilder(_DecoderBuilder):
            def add_weight(self, name: str, *shape: int, **_: float) -> str:
                length = 4 * math.prod(shape)
                tensor = onnx.TensorProto(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape)
                tensor.data_location = tensor.EXTERNAL
                for key, value in {"location": Path(data.name).name, "offset": data.tell(), "length": length}.items():
                    tensor.external_data.add(key=key, value=str(value))
                for start in range(0, length, len(noise)):
                    data.write(noise[: length - start])
                self.weights.append(tensor)
                return name

        path.write_bytes(StreamingBuilder(Config(cache=True, **options)).build_model().SerializeToString())
        return data.tell()


def benchmark_memory(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A 3 GiB model with external data, on 4 devices of 1 GiB. Target: a peak under 0.75 GiB, mapped pages included."""
    # The second shows that the largest weight does not set the peak. A rank would need over 1 GiB to load its shard.
    cases = {
        "14 layers": ({"layers": 14, "vocabulary": 24000}, ["--devices", "4", "--memory-limit", "1GiB"]),
        "a tied table of 2.3 GiB": ({"layers": 4, "vocabulary": 300000, "tied": True}, ["--mesh", "4"]),
    }
    for label, (shape, options) in cases.items():
        size = write_decoder(model := work_directory / "large.onnx", width=2048, heads=16, **shape)
        cost = measure_partition(model, *options, "--dim", "sequence_length=16")
        print(
            f"  {label:<24} {size / GIB:.2f} GiB on {cost.mesh}: peak {cost.peak / GIB:.2f} GiB, "
            f"{cost.seconds:.1f} s ({cost.cpu_seconds:.1f} s of CPU)",
            flush=True,
        )


def benchmark_growth(model_root: Path, work_directory: Path, rounds: int) -> None:
    """10 times the layers, and 10 times the ranks. Target: at most 12 times the time and the memory."""
    for layers in (4, 40):
        write_decoder(work_directory / f"{layers}.onnx", layers=layers, width=320, heads=40)
    pairs = {
        "4 and 40 layers on 2x2": [(4, "2x2"), (40, "2x2")],
        "tp=4 and tp=40": [(4, "4"), (4, "40")],
        "2x2 and 20x2": [(4, "2x2"), (4, "20x2")],
        "4x8 and 40x8": [(4, "4x8"), (4, "40x8")],
    }
    for label, pair in pairs.items():
        runs = [
            [measure_partition(work_directory / f"{layers}.onnx", "--mesh", mesh) for layers, mesh in pair]
            for _ in range(rounds)
        ]
        print(f"  {label}")
        metrics = ("seconds", "time", 1, "s"), ("cpu_seconds", "CPU", 1, "s"), ("growth", "memory", MIB, "MiB")
        for field, name, scale, unit in metrics:
            small, large = ([getattr(cost, field) / scale for cost in side] for side in zip(*runs))
            ratios = [b / a for a, b in zip(small, large)]
            print(
                f"    {name:<7}{statistics.median(small):8.2f} and {statistics.median(large):8.2f} {unit:<4}"
                f"ratio {statistics.median(ratios):.1f} [{min(ratios):.1f}, {max(ratios):.1f}]",
                flush=True,
            )


if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("This benchmark reads /proc, so it needs Linux.")
    run_sections(__doc__, [benchmark_memory, benchmark_growth], rounds=3)
