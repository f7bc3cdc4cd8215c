#!/usr/bin/env python3
"""Runs ONNX's own operator tests with each dim of each input in turn split over 3 ranks.

Every split goes through `partition` with one annotation, and its outputs are compared with those of ONNX Runtime on
the unsplit model. Integer vectors and scalars after the first input, such as axes and sizes, are made constants, as
they are in real models; their dims are split too.
"""

import argparse
import faulthandler
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel.formats.values import is_ml_dtype
from autoparallel.rules.traits import is_random
from autoparallel.runtime import run_in_process
from tests.support.graphs import assert_same, count_collectives, run_reference_model
from tests.support.onnx_cases import load_onnx_cases, to_runnable_sample

MESH = "x=3"
FAILURES = ("wrong", "crashed")


@dataclass(frozen=True)
class SplitResult:
    """One test with one dim split. `outcome` is "kept split", "gathered", "rejected" or one of `FAILURES`."""

    test: str
    annotation: str
    constant: bool  # the split input was converted to a constant
    outcome: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: {self.test} with {self.annotation} {self.detail}".strip()


def check_cases(cases: Iterable[Any], as_written: bool = False, max_splits: int | None = None) -> Iterator[SplitResult]:
    """Yield a result for each split of each of `cases` that ONNX Runtime can run, or for `max_splits` sampled ones."""
    for sample in filter(None, (to_runnable_sample(case, not as_written, run_reference) for case in cases)):
        try:
            program = ap.load(sample.model)
        except ap.AutoParallelError as error:
            yield SplitResult(sample.name, "any layout", False, "rejected", _format_error(error))
            continue
        expected, splits = run_reference(sample.model, sample.feeds), list(_list_splits(sample.model))
        for name, layout in random.Random(sample.name).sample(splits, min(max_splits or len(splits), len(splits))):
            outcome = _run_split(program, sample.feeds, {name: layout}, expected)
            yield SplitResult(sample.name, f"{name}={layout}", name not in sample.feeds, *outcome)


def _list_splits(model: onnx.ModelProto) -> Iterator[tuple[str, str]]:
    """Yield (input name, layout). Sequences have no dims, and `partition` does not split strings."""
    graph = model.graph
    tensors = {info.name: info.type.tensor_type for info in graph.input}
    ranks = {
        name: len(tensor_type.shape.dim)
        for name, tensor_type in tensors.items()
        if tensor_type.elem_type != onnx.TensorProto.STRING
    }
    for name, rank in (ranks | {tensor.name: len(tensor.dims) for tensor in graph.initializer}).items():
        for dim in range(rank):
            yield name, ",".join("x" if axis == dim else "_" for axis in range(rank))


def _run_split(
    program: ap.Program, feeds: dict[str, Any], shardings: dict[str, str], expected: dict[str, Any]
) -> tuple[str, str]:
    try:
        parts = ap.partition(program, MESH, shardings=shardings, plan="propagate")
        with tempfile.TemporaryDirectory() as output_directory:
            parts.save(output_directory)
            outputs = run_in_process(output_directory, feeds)
    except Exception as error:
        return "crashed", _format_error(error)
    has_random_op = any(map(is_random, parts.context.program.facts.ops.values()))
    try:
        for name, reference_output in expected.items():
            actual = _upcast(outputs[name])
            assert_same(
                *(map(np.zeros_like, (actual, reference_output)) if has_random_op else (actual, reference_output)), name
            )
    except AssertionError as error:
        return "wrong", _format_error(error)
    return "gathered" if count_collectives(parts)["AllGather"] else "kept split", ""


def _format_error(error: Exception) -> str:
    return f"({type(error).__name__}: {' '.join(str(error).split())[:300]})"


def run_reference(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    """Return the unsplit outputs. Types that NumPy lacks are passed as float32, since ONNX Runtime cannot take them."""
    upcast_model = onnx.ModelProto()
    upcast_model.CopyFrom(model)
    graph, feeds = upcast_model.graph, dict(feeds)
    for info in filter(_has_narrow_type, graph.input):
        name, tensor_type = info.name, info.type.tensor_type
        keeps_infinity = {"saturate": 0} if tensor_type.elem_type == onnx.TensorProto.FLOAT8E5M2 else {}
        graph.node.insert(
            0, helper.make_node("Cast", [f"{name}.wide"], [name], to=tensor_type.elem_type, **keeps_infinity)
        )
        info.name, tensor_type.elem_type = f"{name}.wide", onnx.TensorProto.FLOAT
        feeds[info.name] = _upcast(feeds.pop(name))
    for info in filter(_has_narrow_type, graph.output):
        graph.node.append(helper.make_node("Cast", [info.name], [f"{info.name}.wide"], to=onnx.TensorProto.FLOAT))
        info.name, info.type.tensor_type.elem_type = f"{info.name}.wide", onnx.TensorProto.FLOAT
    return {
        info.name: value for info, value in zip(model.graph.output, run_reference_model(upcast_model, feeds).values())
    }


def _has_narrow_type(info: onnx.ValueInfoProto) -> bool:
    element = info.type.tensor_type.elem_type
    return bool(element) and is_ml_dtype(helper.tensor_dtype_to_np_dtype(element))


def _upcast(value: Any) -> Any:
    return value.astype(np.float32) if isinstance(value, np.ndarray) and is_ml_dtype(value.dtype) else value


def format_report(runs: list[SplitResult]) -> str:
    def format_fraction(subset: list[SplitResult]) -> str:
        split_count = sum(run.outcome == "kept split" for run in subset)
        return f"{split_count} of {len(subset)} ({split_count / max(len(subset), 1):.1%})"

    counts, data_runs = Counter(run.outcome for run in runs), [run for run in runs if not run.constant]
    return (
        f"{len(runs)} splits of {len({run.test for run in runs})} tests: "
        f"{counts['wrong']} wrong, {counts['crashed']} crashed, {counts['rejected']} rejected at load\n"
        f"with no gather: {format_fraction(runs)}; of the inputs that are data: {format_fraction(data_runs)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", help="only the tests whose names contain one of these")
    parser.add_argument("--most", dest="max_splits", type=int, metavar="N", help="sample N splits of each test")
    parser.add_argument("--as-written", action="store_true", help="make no input a constant")
    parser.add_argument("--verbose", action="store_true", help="print every split, not only the failures")
    options = parser.parse_args()
    faulthandler.enable()
    cases = [
        case for case in load_onnx_cases() if any(substring in case.name for substring in options.substrings or [""])
    ]
    runs = []
    for run in check_cases(cases, options.as_written, options.max_splits):
        runs.append(run)
        if options.verbose or run.detail:
            print(run, flush=True)
    print(format_report(runs))
    return int(not runs or any(run.outcome in FAILURES for run in runs))


if __name__ == "__main__":
    sys.exit(main())
