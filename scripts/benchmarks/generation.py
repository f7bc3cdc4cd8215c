#!/usr/bin/env python3
"""Measures text generation with SmolLM2 on two ranks of one thread, against onnxruntime-genai on two threads."""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import autoparallel as ap

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from scripts.benchmarks.harness import format_ratio, measure_in_subprocess, measure_interleaved, run_sections
from scripts.fetch_models import fetch_model

NEW_TOKENS = 48
LONG_PROMPT_LENGTH = 2048
END_TOKEN_ID = 2
QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe.",
    "How do I boil an egg?",
    "What is a prime number?",
    "Write a short poem about the sea at night.",
    "Who was Marie Curie?",
    "Explain gravity to a child.",
    "What is the difference between a list and a tuple in Python?",
]

# It runs in the environment that has onnxruntime-genai, and prints the tokens per second of one padded batch.
GENAI_SCRIPT = """
import json, sys, time, numpy, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 2}}}}))
model, prompts, count = genai.Model(config), json.loads(sys.argv[2]), int(sys.argv[3])
pad, longest = json.load(open(sys.argv[1] + "/genai_config.json"))["model"]["pad_token_id"], max(map(len, prompts))
def generate(rows, count):
    parameters = genai.GeneratorParams(model)
    length = len(rows[0]) + count
    parameters.set_search_options(max_length=length, min_length=length, batch_size=len(rows), do_sample=False)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(numpy.array(rows, numpy.int32))
    while not generator.is_done():
        generator.generate_next_token()
generate([prompts[0][:8]], 2)
padded = [prompt + [pad] * (longest - len(prompt)) for prompt in prompts]
start = time.perf_counter()
generate(padded, count)
print(len(prompts) * count / (time.perf_counter() - start))
"""


def measure_engine(engine: ap.Engine, prompts: list[list[int]], count: int, rng: np.random.Generator) -> float:
    """Return the tokens per second. Each round has another first token, so it reuses no earlier round's cache."""
    first_token = int(rng.integers(1000, 20000))
    generate = partial(engine.generate, max_tokens=count, temperature=0, logit_bias={END_TOKEN_ID: -100})
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        completions = list(pool.map(generate, [[first_token, *prompt[1:]] for prompt in prompts]))
        return sum(len(completion.token_ids) for completion in completions) / (time.perf_counter() - start)


def compare_with_genai(name: str, mesh: str, model_root: Path, work_directory: Path, rounds: int) -> None:
    directory = fetch_model(name, model_root).parent
    fused_directory = directory if name == "smollm2-int4" else fetch_model("smollm2-genai", model_root).parent
    python, rng = model_root / "environments/genai/bin/python", np.random.default_rng(0)
    ap.partition(directory, mesh, passes=["fuse_attention"] if name == "smollm2" else []).save(work_directory)
    with ap.Engine(work_directory, threads=1) as engine:
        chats = [engine.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]
        workloads = {
            "one answer": (chats[:1], NEW_TOKENS),
            "eight answers": (chats, NEW_TOKENS),
            "a long prompt": ([rng.integers(1000, 20000, LONG_PROMPT_LENGTH).tolist()], 1),
        }
        measure_engine(engine, chats[:2], 2, rng)
        for label, (prompts, count) in workloads.items():
            peers = [
                partial(measure_engine, engine, prompts, count, rng),
                partial(measure_in_subprocess, GENAI_SCRIPT, fused_directory, str(prompts), str(count), python=python),
            ]
            rates, genai_rates = measure_interleaved(peers, rounds)
            medians = f"{statistics.median(rates):7.2f} against {statistics.median(genai_rates):7.2f}"
            print(f"  {label:<16} {medians}   ratio {format_ratio(rates, genai_rates)}", flush=True)


def benchmark_int4(model_root: Path, work_directory: Path, rounds: int, mesh: str) -> None:
    """onnxruntime-genai's int4 export, in generated tokens per second, including the prompts' time."""
    compare_with_genai("smollm2-int4", mesh, model_root, work_directory, rounds)


def benchmark_float32(model_root: Path, work_directory: Path, rounds: int, mesh: str) -> None:
    """onnxruntime-genai's float32 export, in the same unit."""
    compare_with_genai("smollm2-genai", mesh, model_root, work_directory, rounds)


def benchmark_optimum(model_root: Path, work_directory: Path, rounds: int, mesh: str) -> None:
    """Optimum's export with fuse_attention, against onnxruntime-genai on its own float32 export."""
    compare_with_genai("smollm2", mesh, model_root, work_directory, rounds)


if __name__ == "__main__":
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--mesh", default="tp=2", help="a mesh of two ranks [default: tp=2]")
    run_sections(__doc__, [benchmark_int4, benchmark_float32, benchmark_optimum], rounds=3, extra_options=[options])
