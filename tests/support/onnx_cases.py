"""ONNX's node tests and the project's op samples, in a form that ONNX Runtime can run."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.graphs import make_random_feeds, parse_test_model, run_reference_model


@dataclass(frozen=True)
class Sample:
    """A model of one op, and inputs for it."""

    name: str
    model: onnx.ModelProto
    feeds: dict

    @classmethod
    def parse(cls, text, opset=21, **overrides):
        """`overrides` has the sizes of symbolic dims, and the values of inputs and weights that must not be random."""
        model = parse_test_model(text, opset, **overrides)
        return cls(" ".join(text.split()), model, make_random_feeds(model, **overrides))

    @property
    def key(self):
        node = self.model.graph.node[-1]
        return node.domain, node.op_type


@cache
def load_onnx_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


@cache
def group_onnx_cases():
    """Return the single-node cases, by domain and op type."""
    result = defaultdict(list)
    for case in load_onnx_cases():
        if len(case.model.graph.node) == 1:
            node = case.model.graph.node[0]
            result[node.domain, node.op_type].append(case)
    return result


@cache
def load_project_samples():
    files = sorted((Path(__file__).parents[1] / "rules/samples").glob("*.py"))
    return [sample for file in files for sample in import_module(f"tests.rules.samples.{file.stem}").SAMPLES]


def to_runnable_sample(case, freeze=True, run=run_reference_model):
    """Return `case` at the newest opset that ONNX Runtime supports, or None. `freeze` makes axes and sizes
    constants.
    """
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]
    feeds = {info.name: np.asarray(x) if isinstance(x, np.generic) else x for info, x in zip(graph.input, arrays)}
    for info in list(graph.input)[graph.node[0].op_type != "ConstantOfShape" :] if freeze else ():
        x = feeds[info.name]
        is_parameter = info.name in ("scales", "roi") or (isinstance(x, np.ndarray) and x.dtype in (np.int64, bool))
        if info.type.HasField("tensor_type") and x.dtype != object and x.ndim <= is_parameter:
            graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            graph.input.remove(info)
    model.ir_version = min(model.ir_version, 13)
    imports = [entry for entry in model.opset_import if not entry.domain]
    declared_opset = imports[0].version if imports else 0
    for version in (declared_opset, *(older for older in (25, 24, 23, 22, 21) if older < declared_opset)):
        for entry in imports:
            entry.version = version
        try:
            run(model, feeds)
        except Exception:
            continue
        return Sample(case.name, model, feeds)
    return None
