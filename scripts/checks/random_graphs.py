#!/usr/bin/env python3
"""Partitions random graphs of nested If, Loop and Scan, and compares each with ONNX Runtime. Failures are shrunk.

The seeds are distributed over worker processes. A graph that crashes its worker counts as a failure.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.random_families import make_mixed_case
from tests.support.random_graphs import RandomCase, make_random_case

_OUTCOME_PREFIX = "outcome: "  # starts the last line that a worker prints for each graph


def find_error(case: RandomCase, kinds: list[str]) -> Exception | None:
    try:
        case.check(kinds)
    except Exception as error:
        return error
    return None


def is_valid(case: RandomCase) -> bool:
    return 0 < len(case.filter_runnable_feeds()) == len(case.feeds)


def shrink_case(case: RandomCase, error: Exception, kinds: list[str]) -> RandomCase:
    candidates = (
        candidate
        for candidate in case.shrink()
        if is_valid(candidate) and type(find_error(candidate, kinds)) is type(error)
    )
    return shrink_case(smaller_case, error, kinds) if (smaller_case := next(candidates, None)) else case


def run_seed(seed: int, arguments: argparse.Namespace) -> str:
    families = arguments.families or (arguments.all and seed % 3 == 0)
    edges = arguments.edges or (arguments.all and seed % 5 < 3)
    case = (make_mixed_case if families else make_random_case)(seed, edges=edges)
    error = find_error(case, arguments.on)
    if not case.feeds or (error and not is_valid(case)):
        return "skipped"
    if error is None:
        return "passed"
    print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    if not arguments.brief:
        print(shrink_case(case, error, arguments.on), flush=True)
    return "failed"


def run_worker(seeds: range) -> list[str]:
    """Return the outcome of each of `seeds`, from one worker that is restarted if it crashes."""
    results: list[str] = []
    while remaining := seeds[len(results) :]:
        command = [
            sys.executable,
            __file__,
            *sys.argv[1:],
            "--worker",
            *map(str, (remaining.start, remaining.stop, remaining.step)),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout or ():
                if line.startswith(_OUTCOME_PREFIX):
                    results.append(line.removeprefix(_OUTCOME_PREFIX).strip())
                else:
                    print(line, end="", flush=True)
        if len(results) < len(seeds):
            print(f"seed {seeds[len(results)]}: the process ended with status {worker.returncode}", flush=True)
            results.append("failed")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--brief", action="store_true", help="give one line for a failure, and don't shrink it")
    parser.add_argument("--families", action="store_true", help="add convolutions, attention, quantized ops and more")
    parser.add_argument("--edges", action="store_true", help="add float16, empty inputs and loops of 0 iterations")
    parser.add_argument("--all", action="store_true", help="--families for 1 seed in 3, and --edges for 3 in 5")
    kinds = ["segments", "native", "openmpi", "sanitized", "nccl"]
    parser.add_argument("--on", nargs="+", choices=kinds, default=kinds[:2], help="see tests/support/executors.py")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="workers; by default one for each core")
    parser.add_argument("--worker", type=int, nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        for seed in range(*arguments.worker):
            print(_OUTCOME_PREFIX + run_seed(seed, arguments), flush=True)
        return
    seeds, jobs = range(arguments.first, arguments.first + arguments.count), arguments.jobs
    with ThreadPoolExecutor(jobs) as pool:
        counts = sum(map(Counter, pool.map(run_worker, (seeds[job::jobs] for job in range(jobs)))), Counter())
    print(f"{len(seeds)} graphs: {counts['failed']} failed; ONNX Runtime itself cannot run {counts['skipped']} of them")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
