#!/usr/bin/env python3
"""Compares symbolic shape inference with ONNX Runtime, on ONNX's operator tests and the rules' samples.

Some or all dims of a sample's inputs become independent symbols, and entries of its size operands are computed from
further dims. It is then fed small sizes, 0 and 1 among them. Wherever ONNX Runtime accepts a feed that breaks no
assumption, the inferred shapes and elements must be those of the run.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import autoparallel as ap
from autoparallel.rules.traits import is_random
from autoparallel.runtime import run_in_process
from autoparallel.sharding import Size
from autoparallel.sharding.sizes import evaluate, get_symbols, substitute
from tests.support.children import map_in_child
from tests.support.graphs import assert_same
from tests.support.onnx_cases import Sample, group_onnx_cases, load_project_samples, to_runnable_sample

SMALL_SIZES = (0, 0, 1, 1, 2, 3, 4, 5, 7)
FEED_COUNT = 40  # for each variant
SPLIT_FEED_COUNT = 6  # the number of those that also run split
MAX_COMPUTED_ENTRY = 1000  # a larger entry means "to the end"
SOUND_RESULTS = ("correct", "rejected")
AXES_OPERANDS = ("axes", "axis")


@dataclass
class Variant:
    """A sample with symbolic dims. `sizes` has the sample's own size for each symbol."""

    sample: Sample
    model: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    sizes: dict[str, int] = field(default_factory=dict)

    def add_symbol(self, size: int) -> str:
        name = f"d{len(self.sizes)}"
        self.sizes[name] = size
        return name

    def sample_sizes(self, rng: random.Random) -> dict[str, int]:
        """Return random sizes. Dims that were equal often must stay equal, so they usually change together."""
        sizes = dict(self.sizes)
        for name in rng.choices(list(sizes), k=rng.randint(1, 3)):
            probability = rng.choice([0, 0.5, 1, 1])
            equal_dims = [
                other for other in sizes if self.sizes[other] == self.sizes[name] and rng.random() < probability
            ]
            sizes.update(dict.fromkeys([name, *equal_dims], rng.choice(SMALL_SIZES)))
        return sizes

    def build_feeds(self, sizes: dict[str, int]) -> dict[str, Any]:
        feeds = {}
        for info in self.model.graph.input:
            original = self.sample.feeds.get(info.name, np.zeros(1, np.float32))
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in info.type.tensor_type.shape.dim]
            feeds[info.name] = np.resize(original, shape) if isinstance(original, np.ndarray) else original
        return feeds


def create_variant(sample: Sample, rng: random.Random) -> Variant:
    variant = Variant(sample)
    variant.model.CopyFrom(sample.model)
    graph, probability = variant.model.graph, rng.choice([0.3, 0.6, 1])
    del graph.value_info[:]
    for info in graph.output:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    for info in (info for info in graph.input if info.type.HasField("tensor_type")):
        dims = [variant.add_symbol(n) if rng.random() < probability else n for n in sample.feeds[info.name].shape]
        info.type.CopyFrom(helper.make_tensor_type_proto(info.type.tensor_type.elem_type, dims))
    for tensor in list(graph.initializer):
        is_size = tensor.data_type == onnx.TensorProto.INT64 and len(tensor.dims) < 2 and 0 < np.prod(tensor.dims) < 9
        if is_size and tensor.name not in AXES_OPERANDS and rng.random() < 0.6:
            _compute_entries(variant, tensor, rng)
    return variant


def _compute_entries(variant: Variant, tensor: onnx.TensorProto, rng: random.Random) -> None:
    """Replace a constant by a Concat in which some entries are `d`, `-d` or `d - 2`, for a dim d of a new input."""
    graph, nodes, entries = variant.model.graph, [], []

    def add_constant(name: str, numbers: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.int64), name))
        return name

    for index, entry in enumerate(map(int, numpy_helper.to_array(tensor).flat)):
        entries.append(name := f"{tensor.name}_{index}")
        if abs(entry) > MAX_COMPUTED_ENTRY or rng.random() < 0.4:
            add_constant(name, [entry])
            continue
        sign, offset = (1, -2) if entry >= -2 and rng.random() < 0.3 else (-1 if entry < 0 else 1, 0)
        dim = variant.add_symbol((entry - offset) * sign)
        graph.input.append(helper.make_tensor_value_info(f"{name}_source", onnx.TensorProto.FLOAT, [dim]))
        nodes.append(helper.make_node("Shape", [f"{name}_source"], [f"{name}_dim"]))
        nodes.append(helper.make_node("Mul", [f"{name}_dim", add_constant(f"{name}_sign", [sign])], [f"{name}_signed"]))
        nodes.append(helper.make_node("Add", [f"{name}_signed", add_constant(f"{name}_offset", [offset])], [name]))
    joined = f"{tensor.name}_joined" if not tensor.dims else tensor.name
    nodes.append(helper.make_node("Concat", entries, [joined], axis=0))
    if not tensor.dims:
        nodes.append(helper.make_node("Gather", [joined, add_constant(f"{tensor.name}_first", 0)], [tensor.name]))
    graph.initializer.remove(tensor)
    for node in reversed(nodes):
        graph.node.insert(0, node)


def check_inferred_shapes(program: ap.Program, feeds: dict[str, Any], outputs: dict[str, Any]) -> str:
    """Return one of `SOUND_RESULTS`, or a description of the error."""
    facts, arrays = program.facts, {**outputs, **feeds}
    measured = {
        name: arrays[value.name].shape[dim]
        for name, (value, dim) in facts.symbol_origins.items()
        if dim < getattr(arrays.get(value.name), "ndim", 0)
    }

    def matches(inferred: tuple[Size, ...], actual: Any) -> bool:
        sizes = [substitute(size, measured) for size in inferred]
        return len(sizes) == len(actual) and all(get_symbols(size) or size == n for size, n in zip(sizes, actual))

    excesses = (
        assumption.lesser - assumption.greater
        for assumptions in facts.assumptions.values()
        for assumption in assumptions
    )
    if any(evaluate(excess, measured) > 0 for excess in excesses if get_symbols(excess) <= measured.keys()):
        return "rejected"
    for value in program.main_block.outputs:
        info, actual = facts.infos[value], outputs[value.name or ""]
        if info.shape is not None and not matches(info.shape, actual.shape):
            return f"{value.name} has the shape {actual.shape}, not {info.shape}"
        if info.contents is not None and not matches(info.contents, actual.ravel()):
            return f"{value.name} is {actual.tolist()}, not {info.contents}"
    return "correct"


def check_split_outputs(output_directory: str, feeds: dict[str, Any], outputs: dict[str, Any]) -> str:
    try:
        for name, actual in run_in_process(output_directory, feeds).items():
            assert_same(actual, outputs[name], name, min_scale=1)
    except (ap.AutoParallelError, AssertionError) as error:
        return f"split: {' '.join(str(error).split())[:300]}"
    return "correct"


def _create_session(model: onnx.ModelProto) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options)


def _save_split(variant: Variant, program: ap.Program, rng: random.Random, output_directory: str) -> None:
    """Partition the model with one dim of one of the sample's original inputs split, and save it."""
    arrays = {name: x for name, x in variant.sample.feeds.items() if getattr(x, "ndim", 0) and x.dtype != object}
    shardings = {}
    for name in rng.sample(sorted(arrays), min(1, len(arrays))):
        dim = rng.randrange(arrays[name].ndim)
        shardings[name] = ",".join("x" if axis == dim else "_" for axis in range(arrays[name].ndim))
    ap.partition(program, "x=2", shardings=shardings, plan="propagate").save(output_directory)


def check_variant(variant: Variant, rng: random.Random, split: bool) -> Iterator[tuple[dict[str, int], str]]:
    """Yield the sizes and the result of each sampled feed that ONNX Runtime accepts."""
    try:
        session = _create_session(variant.model)
    except Exception:  # ONNX Runtime's errors have no common class
        return
    try:
        program = ap.load(variant.model)
    except ap.AutoParallelError:
        return
    names = [output.name for output in session.get_outputs()]

    def run(sizes: dict[str, int]) -> tuple[str, dict[str, Any]]:
        feeds = variant.build_feeds(sizes)
        outputs = dict(zip(names, session.run(None, feeds)))
        return check_inferred_shapes(program, feeds, outputs), outputs

    sampled = [variant.sizes, *(variant.sample_sizes(rng) for _ in range(FEED_COUNT))]
    distinct = list({str(sizes): sizes for sizes in sampled}.values())
    accepted = [(sizes, *result) for sizes, result in zip(distinct, map_in_child(run, distinct)) if result]
    yield from ((sizes, outcome) for sizes, outcome, _ in accepted)
    correct_runs = [(sizes, outputs) for sizes, outcome, outputs in accepted if outcome == "correct"][:SPLIT_FEED_COUNT]
    if split and correct_runs and not any(map(is_random, program.facts.ops.values())):
        with tempfile.TemporaryDirectory() as output_directory:
            _save_split(variant, program, rng, output_directory)
            results = map_in_child(
                lambda run: check_split_outputs(output_directory, variant.build_feeds(run[0]), run[1]), correct_runs
            )
        yield from (
            (sizes, outcome or "split: a rank has crashed") for (sizes, _), outcome in zip(correct_runs, results)
        )


def check_sample(sample: Sample, variant_count: int, seed: int = 0, split: bool = False) -> Iterator[str]:
    """Yield a result for each feed of each variant of `sample`."""
    for index in range(variant_count):
        rng = random.Random(f"{sample.name} {seed} {index}")
        variant = create_variant(sample, rng)
        for sizes, result in check_variant(variant, rng, split) if variant.sizes else ():
            yield result if result in SOUND_RESULTS else _describe_failure(variant, sizes, result)


def _describe_failure(variant: Variant, sizes: dict[str, int], error: str) -> str:
    *_, op = ap.load(variant.model).facts.ops.values()
    operands = ", ".join(str(info and (list(info.contents or ()) or info.shape)) for info in op.inputs)
    return f"{variant.sample.name[:60]}: {op.type}({operands}) at {sizes}: {error}"


def select_samples(op_types: list[str], max_cases: int, seed: int) -> Iterator[Sample]:
    for (_, op_type), cases in sorted(group_onnx_cases().items()):
        if op_type in (op_types or [op_type]):
            yield from filter(
                None, map(to_runnable_sample, random.Random(seed).sample(cases, min(max_cases, len(cases))))
            )
    yield from (sample for sample in load_project_samples() if not op_types or sample.key[1] in op_types)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op_types", nargs="*", help="only these ops")
    parser.add_argument("--most", dest="max_cases", type=int, default=8, metavar="N", help="sample N tests per op")
    parser.add_argument("--variants", type=int, default=3, metavar="N", help="variants per sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", action="store_true", help="also split one dim over 2 ranks, and compare the results")
    options = parser.parse_args()
    counts = Counter[str]()
    for sample in select_samples(options.op_types, options.max_cases, options.seed):
        results = list(check_sample(sample, options.variants, options.seed, options.split))
        counts.update(result if result in SOUND_RESULTS else "wrong" for result in results)
        if failure := next((result for result in results if result not in SOUND_RESULTS), None):
            print(failure, flush=True)
    print(f"{counts.total()} feeds: {counts['wrong']} wrong, {counts['rejected']} rejected for breaking an assumption")
    return int(counts["wrong"] > 0 or not counts)


if __name__ == "__main__":
    sys.exit(main())
