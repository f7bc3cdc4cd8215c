#!/usr/bin/env python3
"""Measures the planner: the time of the mesh search, and the accuracy of its predictions after `calibrate`.

Run it on an idle machine, on Linux.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import psutil
from onnx import TensorProto, numpy_helper

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from examples.transformer import Config, _DecoderBuilder
from scripts.benchmarks.graphs import build_qwen3_235b
from scripts.benchmarks.harness import MIB, build_text_feeds, format_ratio, measure_interleaved, run_sections
from scripts.fetch_models import fetch_model
from tests.support.experts import build_unfused_moe

SHAPES = {"pixel_values": (1, 3, 224, 224), "input_features": (1, 80, 3000)}
LLAMA_70B = {"layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "hidden": 28672, "vocabulary": 128256}
LLAMA_8B = LLAMA_70B | {"layers": 32, "width": 4096, "heads": 32, "hidden": 14336}


class Case(NamedTuple):
    name: str
    tokens: int = 0  # of a step
    past: int = 0  # in its cache
    vocabulary: int = 0
    file: str = ""  # replaces the recipe's file name

    def __str__(self) -> str:
        name = f"{self.name} {self.file.partition('_')[0]}".strip()
        return f"{name}, {self.tokens} after {self.past}" if self.tokens else name


FITTED = [
    Case("minilm", 128, 0, 30522),
    Case("minilm", 8, 0, 30522),
    Case("minilm-fp16", 128, 0, 30522),
    Case("gpt2", 128, 128, 50257),
    Case("gpt2", 1, 128, 50257),
    Case("smollm2", 128, 128, 49152),
    Case("smollm2", 1, 128, 49152),
    Case("vit"),
    Case("resnet50"),
]
HELD_OUT = [
    Case("distilbert-fp16", 128, 0, 30522),
    Case("t5", 128, 0, 32000, "encoder_model.onnx"),
    Case("whisper", file="encoder_model.onnx"),
    Case("smollm2-genai", 128, 128, 49152),
    Case("distilgpt2", 128, 128, 50257),
]

# In a fresh process: the CPU time of the whole call, after the imports, and that of the planner alone.
TIME_PLAN = """
import json, sys, time, autoparallel, autoparallel.compiler, autoparallel.ops
marks = {}
start = time.process_time()
mark = lambda step: marks.setdefault(step.split()[0], time.process_time())
summary = autoparallel.partition(sys.argv[1], plan_only=True, progress=mark, **json.loads(sys.argv[2])).summary
print(json.dumps([time.process_time() - start, marks["Partitioning"] - marks["Planning"], str(summary)]))
"""


def build_weightless_llama(sizes: dict[str, int]) -> onnx.ModelProto:
    """Return the example decoder at these `sizes`, in float16. Its weights refer to a data file that does not exist."""

    class WeightlessBuilder(_DecoderBuilder):
        offset = 0

        def add_weight(self, name: str, *shape: int, **_: float) -> str:
            length = 2 * int(np.prod(shape))
            tensor = TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT16, data_location="EXTERNAL")
            for key, value in {"location": "absent.data", "offset": self.offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
            self.offset += length
            self.weights.append(tensor)
            return name

    model = WeightlessBuilder(Config(**sizes, cache=True, rotary=True, gated=True)).build_model()
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
        elif attribute.t.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(attribute.t).clip(-65504, 65504).astype(np.float16)
            attribute.t.CopyFrom(numpy_helper.from_array(array))
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def create_plan_timer(model: Path, **options: object):
    command = [sys.executable, "-c", TIME_PLAN, model, json.dumps(options)]
    return lambda: json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def format_comparison(measured_runs: list[list], baseline_runs: list[list], column: int = 0) -> str:
    """Compare one `column` of the results of two plan timers over all rounds."""
    times, baseline_times = ([run[column] for run in runs] for runs in (measured_runs, baseline_runs))
    ratio = format_ratio(times, baseline_times)
    return f"{statistics.median(times):5.2f} s against {statistics.median(baseline_times):5.2f} s   ratio {ratio}"


def benchmark_search(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A graph of Llama-70B's shape on 64 devices of dgx-h100, against SmolLM2 on 2x2: --plan-only, in CPU time."""
    onnx.save(build_weightless_llama(LLAMA_70B), work_directory / "llama.onnx")

    llama = create_plan_timer(work_directory / "llama.onnx", devices=64, cluster="dgx-h100")
    runs, baseline_runs = measure_interleaved(
        [llama, create_plan_timer(fetch_model("smollm2", model_root), mesh="2x2")], rounds
    )
    for column, label in enumerate(["from file to summary", "the planner alone"]):
        print(f"  {label:<22} {format_comparison(runs, baseline_runs, column)}")
    print(f"\n{runs[0][2]}")


def benchmark_experts(model_root: Path, work_directory: Path, rounds: int) -> None:
    """Qwen3-235B's shape on 64 GPUs against SmolLM2 on 2x2, and plain exports of 128 experts a layer on tp=2."""
    onnx.save(build_qwen3_235b(), work_directory / "qwen.onnx")
    qwen = create_plan_timer(work_directory / "qwen.onnx", devices=64, cluster="dgx-h100", backend="nccl")
    runs, baseline_runs = measure_interleaved(
        [qwen, create_plan_timer(fetch_model("smollm2", model_root), mesh="2x2")], rounds
    )
    print(f"  {format_comparison(runs, baseline_runs)}")
    print(f"\n{runs[0][2]}\n")
    for layers in (3, 12, 48):
        onnx.save(model := build_unfused_moe(layers, experts=128), work_directory / "plain.onnx")
        seconds, nodes = create_plan_timer(work_directory / "plain.onnx", mesh="2")()[0], len(model.graph.node)
        print(
            f"  {layers:2} layers, {nodes:6} nodes: {seconds:5.1f} s, {1e3 * seconds / nodes:.2f} ms a node", flush=True
        )


def benchmark_training(model_root: Path, work_directory: Path, rounds: int) -> None:
    """A training step of Llama-8B's shape on 8 devices of dgx-h100, against its inference plan."""
    onnx.save(build_weightless_llama(LLAMA_8B), work_directory / "llama.onnx")
    for rows, tokens in [(8, 128), (8, 4096)]:
        dims = {"batch_size": rows, "sequence_length": tokens, "past_sequence_length": 0}
        options = {"devices": 8, "cluster": "dgx-h100", "dims": dims}
        step = create_plan_timer(work_directory / "llama.onnx", train="cross-entropy:logits", **options)
        runs, baseline_runs = measure_interleaved(
            [step, create_plan_timer(work_directory / "llama.onnx", **options)], rounds
        )
        print(
            f"  {rows} rows of {tokens} tokens: {format_comparison(runs, baseline_runs)}\n\n{runs[0][2]}\n", flush=True
        )


def read_max_rank_memory(field: str) -> int:
    """Return the maximum of the /proc status `field` over the ranks of the only open session, in bytes."""
    reports = (Path(f"/proc/{process.pid}/status").read_text() for process in psutil.Process().children(recursive=True))
    return 1024 * max(int(text.partition(f"{field}:")[2].split()[0]) for text in reports)


def generate_feeds(session, case: Case) -> Iterator[dict[str, np.ndarray]]:
    """Yield feeds with tokens from the whole vocabulary, since an embedding's rows take memory only once read."""
    rng = np.random.default_rng(0)
    if case.tokens:
        feeds = build_text_feeds(session, case.tokens, case.past)
    else:
        (image,) = session.get_inputs()
        feeds = {image.name: rng.random(SHAPES[image.name], "f")}
    while True:
        yield feeds | ({"input_ids": rng.integers(case.vocabulary, size=(1, case.tokens))} if case.tokens else {})


def partition_case(case: Case, model_root: Path, cluster: Path, mesh: str):
    model = fetch_model(case.name, model_root)
    model = model.with_name(case.file or model.name)
    total = case.past + case.tokens
    sizes = {"sequence_length": case.tokens, "encoder_sequence_length": case.tokens, "past_sequence_length": case.past}
    sizes |= {"total_sequence_length": total, "past_sequence_length + sequence_length": total, "feature_size": 80}
    sizes |= {"batch_size": 1, "batch": 1}
    sizes |= {} if case.tokens else {"encoder_sequence_length": 3000}
    names = ap.load(model).facts.declared_names.values()
    return ap.partition(model, mesh, cluster=cluster, dims={name: sizes[name] for name in names if name in sizes})


def measure_case(parts, case: Case, output_directory: Path, rounds: int) -> tuple[float, int]:
    """Return the median step time and the largest rank's peak. Caches stay on the ranks, as the cost model assumes."""
    parts.save(output_directory)
    times = []
    with ap.Session(output_directory, threads=1) as session:
        ties = {new.name: old.name for old, new in parts.context.build_request().states.items()}
        for feeds in generate_feeds(session, case):
            runner = session.tie(ties) if ties else session
            if ties:  # a step that fills the cache, and is not timed
                runner.run(None, build_text_feeds(session, case.past, 0))
            start = time.perf_counter()
            runner.run(None, {name: array for name, array in feeds.items() if name not in ties.values()})
            times.append(time.perf_counter() - start)
            if len(times) > 2 * rounds and (ties or sum(times) > 0.2 * rounds):
                break
        return statistics.median(times[1:]), read_max_rank_memory("VmHWM")


def calibrate_cluster(work_directory: Path) -> Path:
    cluster = work_directory / "cluster.toml"
    subprocess.run([Path(sys.executable).with_name("autoparallel"), "calibrate", "-o", cluster], check=True)
    return cluster


def measure_idle_memory(work_directory: Path) -> int:
    trivial = '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
    ap.partition(onnx.parser.parse_model(trivial), "2").save(work_directory / "out")
    with ap.Session(work_directory / "out", threads=1) as session:
        session.run(None, {"x": np.zeros(2, np.float32)})
        return read_max_rank_memory("VmRSS")


def compare_predictions(cases: list[Case], model_root: Path, work_directory: Path, rounds: int) -> None:
    cluster, idle = calibrate_cluster(work_directory), measure_idle_memory(work_directory)
    for case in cases:
        parts = partition_case(case, model_root, cluster, "2")
        (step, peak), summary = measure_case(parts, case, work_directory / "out", rounds), parts.summary
        peak -= idle
        print(
            f"  {case!s:<30} step {1e3 * summary.step_seconds:6.1f} / {1e3 * step:6.1f} ms = "
            f"{summary.step_seconds / step:.2f}   peak {summary.peak_bytes / MIB:4.0f} / {peak / MIB:4.0f} MiB = "
            f"{summary.peak_bytes / peak:.2f}",
            flush=True,
        )


def benchmark_fitted(model_root: Path, work_directory: Path, rounds: int) -> None:
    """After `calibrate`, on two ranks of one thread: predicted / measured. The peak is RSS above an idle rank's."""
    compare_predictions(FITTED, model_root, work_directory, rounds)


def benchmark_held_out(model_root: Path, work_directory: Path, rounds: int) -> None:
    """The same for models that no constant was fitted on."""
    compare_predictions(HELD_OUT, model_root, work_directory, rounds)


def benchmark_meshes(model_root: Path, work_directory: Path, rounds: int) -> None:
    """For those, on each mesh of two ranks: predicted / measured ms, and the predicted best over the measured best."""
    cluster = calibrate_cluster(work_directory)
    for case in HELD_OUT:
        times = {}
        for mesh in ("tp=2", "pp=2", "dp=2", "x=2"):
            parts = partition_case(case, model_root, cluster, mesh)
            times[mesh] = parts.summary.step_seconds, measure_case(parts, case, work_directory / "out", rounds)[0]
        chosen, best = min(times.values())[1], min(step for _, step in times.values())
        text = "  ".join(f"{mesh} {1e3 * predicted:.0f}/{1e3 * step:.0f}" for mesh, (predicted, step) in times.items())
        print(f"  {case!s:<30} {text}   {chosen / best:.2f}", flush=True)


if __name__ == "__main__":
    run_sections(
        __doc__,
        [
            benchmark_search,
            benchmark_experts,
            benchmark_training,
            benchmark_fitted,
            benchmark_held_out,
            benchmark_meshes,
        ],
        rounds=3,
    )
