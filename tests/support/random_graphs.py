"""Random graphs of nested If, Loop and Scan around random ops, on random meshes and with random annotations."""

import random
import tempfile
from dataclasses import dataclass, replace
from itertools import compress, count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import autoparallel as ap
from autoparallel.errors import InputError
from autoparallel.ir.op import CONTRIB_DOMAIN
from tests.support.children import map_in_child
from tests.support.executors import run_output_directory
from tests.support.graphs import assert_same, run_reference_model

MESHES = ["x=2", "x=3", "x=4", "x=2,y=2", "x=2,y=3", "dp=2", "dp=2,tp=2", "tp=3", "pp=2", "pp=2,x=2"]
SIZES = [1, 2, 3, 4, 5, 6, "B", "B", "S"]
FLOAT, FLOAT16, INT64, BOOL = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.BOOL


@dataclass(frozen=True)
class RandomCase:
    model: onnx.ModelProto
    mesh: str
    shardings: dict
    plan: str
    feeds: list
    passes: tuple = ()
    may_violate_assumptions: bool = False  # a feed may then be rejected instead of run

    def check(self, kinds=("segments", "native")):
        options = {"micro_batches": 2} if "pp" in self.mesh else {}
        parts = ap.partition(
            self.model, self.mesh, shardings=self.shardings, plan=self.plan, passes=self.passes, **options
        )
        with tempfile.TemporaryDirectory() as directory:
            parts.save(directory)
            for feeds in self.feeds:
                self._compare(directory, feeds, kinds)
        return parts

    def _compare(self, directory, feeds, kinds):
        expected = run_reference_model(self.model, feeds)
        for kind in kinds:
            try:
                actual = run_output_directory(kind, directory, feeds)
            except InputError as error:
                if (
                    self.may_violate_assumptions
                    and "the plan assumes" in str(error)
                    and not _is_ordinary(feeds, self.model)
                ):
                    continue
                raise
            for name, reference in expected.items():
                # All values are of order 1, and one that cancels to near 0 keeps the rounding error of its terms.
                assert_same(actual[name], reference, f"{name} on {kind}", min_scale=1)

    def filter_runnable_feeds(self):
        """Return the feeds on which the unsplit model neither raises an error nor crashes."""
        results = map_in_child(lambda feeds: bool(run_reference_model(self.model, feeds)), self.feeds)
        return list(compress(self.feeds, results))

    def __str__(self):
        sizes = [{name: x.shape or x.item() for name, x in feeds.items()} for feeds in self.feeds]
        return f"{onnx.printer.to_text(self.model)}\n{self.mesh}, {self.plan}, {self.passes}, {self.shardings}\n{sizes}"

    def shrink(self):
        """Yield the cases that have one annotation less, only one feed, or end at an earlier node."""
        for name in self.shardings:
            yield replace(self, shardings={key: text for key, text in self.shardings.items() if key != name})
        for feeds in self.feeds if len(self.feeds) > 1 else ():
            yield replace(self, feeds=[feeds])
        graph = self.model.graph
        for end, node in enumerate(graph.node, 1):
            for name in node.output if end < len(graph.node) or len(graph.output) > 1 else ():
                model = onnx.ModelProto()
                model.CopyFrom(self.model)
                del model.graph.node[end:], model.graph.output[:]
                model.graph.output.add(name=name)
                text = onnx.printer.to_text(model)
                yield replace(self, model=model, shardings={k: v for k, v in self.shardings.items() if k in text})


def _is_ordinary(feeds, model):
    """Return True if no input is empty and every loop runs at least once."""
    may_skip = any(
        node.op_type == "Loop" and all(node.input[:2]) for graph in _iter_graphs(model.graph) for node in graph.node
    )
    return all(x.size for x in feeds.values()) and feeds["trips"] > 0 and not may_skip


def _iter_graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _iter_graphs(attribute.g)


def _convert_to_float16(case):
    """Return `case` in float16. A model with DynamicQuantizeLinear is unchanged, because that op requires float32."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graphs = list(_iter_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    if any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
        return case
    for graph in graphs:
        scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
        for tensor in graph.initializer:
            if tensor.data_type == FLOAT and tensor.name not in scales:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
        for tensor_type in (value.type.tensor_type for value in (*graph.input, *graph.output)):
            tensor_type.elem_type = FLOAT16 if tensor_type.elem_type == FLOAT else tensor_type.elem_type
    for node in (node for node in nodes if node.op_type == "Cast"):
        node.attribute[0].i = FLOAT16
    feeds = [
        {k: x.astype(np.float16) if x.dtype == np.float32 else x for k, x in case_feeds.items()}
        for case_feeds in case.feeds
    ]
    return replace(case, model=model, feeds=feeds)


def make_random_case(seed, builder_class=None, meshes=MESHES, edges=False):
    """Return the case for `seed`. `edges` adds float16, empty inputs, and stacked outputs of zero iterations."""
    rng = random.Random(seed)
    main = (builder_class or RandomGraphBuilder)(rng, rng.choice([11, 13, 17, 21]))
    main.edge_cases = edges
    shapes = [tuple(rng.choices(SIZES, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 2))]
    inputs = [main.make_value(shape) for shape in shapes]
    main.append_random_ops(rng.randint(2, 6))
    results = {main.values[-1], main.pick()}
    declared = [
        *map(_make_value_info, inputs),
        _make_value_info(_Value("flag", ()), BOOL),
        _make_value_info(_Value("trips", ()), INT64),
    ]
    graph = helper.make_graph(main.nodes, "main", declared, [], main.weights)
    graph.output.extend(helper.make_tensor_value_info(name, FLOAT, None) for name in sorted(v.name for v in results))
    model = helper.make_model(
        graph,
        ir_version=10,
        opset_imports=[helper.make_opsetid("", main.opset), helper.make_opsetid(CONTRIB_DOMAIN, 1)],
    )

    mesh = rng.choice(meshes)
    dim_counts_by_name = {}
    for value in (program := ap.load(model)).values():
        shape = program.facts.infos[value].shape
        dim_counts_by_name.setdefault(value.name, set()).add(len(shape) if shape and value.name[0] in "vw" else None)
    names = sorted(
        name for name, dim_counts in dim_counts_by_name.items() if len(dim_counts) == 1 and None not in dim_counts
    )
    chosen = [inputs[0].name, *rng.sample(names, min(len(names), rng.randint(0, 3)))][rng.random() < 0.2 :]
    axes = [axis for axis in ap.ProcessMesh(mesh).axes if axis != "pp"]
    shardings = {name: _make_random_layout(rng, min(dim_counts_by_name[name]), axes) for name in chosen}

    array_rng, feeds = np.random.default_rng(seed), []
    for number, flag in enumerate([True, False] * (2 if edges else 1)):
        sizes = {"B": rng.choice([1, 1, 2, 3, 5]), "S": rng.choice([1, 2, 4])}
        if number > 1:
            sizes |= dict.fromkeys(rng.choice(["B", "B", "S", "BS"]), 0)
        arrays = {v.name: array_rng.standard_normal([sizes.get(n, n) for n in v.shape], np.float32) for v in inputs}
        feeds.append({**arrays, "flag": np.array(flag), "trips": np.array(rng.randint(0, 3))})
    plan = rng.choice(["propagate", "propagate", "auto"])
    passes = tuple(name for name in ("fuse_collectives", "overlap_communication") if rng.random() < 0.5)
    case = RandomCase(model, mesh, shardings, plan, feeds, passes, may_violate_assumptions=edges)
    if not edges:
        return case
    case = _convert_to_float16(case) if rng.random() < 0.3 else case
    return replace(case, feeds=case.filter_runnable_feeds())


def _make_random_layout(rng, rank, axes):
    entries = [[] for _ in range(rank)]
    for axis in rng.sample(axes, len(axes)):
        if rng.random() < 0.85:
            rng.choice(entries).append(axis)
    return ",".join("+".join(entry) or rng.choice("__?") for entry in entries)


@dataclass(frozen=True)
class _Value:
    name: str
    shape: tuple  # a string is a dynamic size; equal strings are equal sizes


def _make_value_info(value, dtype=FLOAT):
    dims = [size if size in SIZES or isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_value_info(value.name, dtype, dims)


def _replace_dim(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class RandomGraphBuilder:
    """A graph under construction. Each method whose name starts with `add_` appends random ops that read `x`."""

    def __init__(self, rng, opset, parent=None, numbers=None):
        self.rng, self.opset, self.depth = rng, opset, parent.depth + 1 if parent else 0
        self.numbers = numbers or (parent.numbers if parent else count())
        self.values = list(parent.values) if parent else []
        self.nodes, self.weights = [], []
        self.edge_cases = bool(parent and parent.edge_cases)

    def append_random_ops(self, steps):
        simple = [name for name in dir(self) if name.startswith("add_")]
        nested = ["emit_if", "emit_loop", "emit_scan"] * (3 if self.depth == 0 else 1 if self.depth < 3 else 0)
        for _ in range(steps):
            x = self.pick()
            axis = self.rng.randrange(len(x.shape))
            getattr(self, self.rng.choice([*simple, "add_product", "add_binary", *nested]))(x, axis)

    def pick(self, shape=None):
        """Return a random value, of `shape` if that is given. Recent values are the most likely."""
        candidates = [value for value in self.values if shape in (None, value.shape)]
        return candidates[max(len(candidates) - 1 - int(self.rng.expovariate(0.9)), 0)]

    def make_name(self, prefix):
        return f"{prefix}{next(self.numbers)}_"

    def make_value(self, shape):
        self.values.append(_Value(self.make_name("v"), shape))
        return self.values[-1]

    def make_constant(self, elements, dtype=np.int64, prefix="c"):
        self.weights.append(numpy_helper.from_array(np.asarray(elements, dtype), self.make_name(prefix)))
        return self.weights[-1].name

    def make_weight(self, *shape):
        return self.make_constant(np.random.default_rng(len(self.weights)).uniform(-0.7, 0.7, shape), np.float32, "w")

    def emit_node(self, op_type, *inputs, outputs=None, **attributes):
        outputs = outputs or [self.make_name("t")]
        names = [value.name if isinstance(value, _Value) else value for value in inputs]
        self.nodes.append(helper.make_node(op_type, names, outputs, **attributes))
        return outputs[0]

    def emit_op(self, shape, op_type, *inputs, **attributes):
        self.emit_node(op_type, *inputs, outputs=[self.make_value(shape).name], **attributes)
        return self.values[-1]

    def make_axes(self, since, *axes):
        """Return the inputs and the attributes that pass `axes` to an op. They are an input from opset `since`."""
        return ([self.make_constant(axes)], {}) if self.opset >= since else ([], {"axes": axes})

    def emit_size(self, x, axis):
        return self.emit_node("Gather", self.emit_node("Shape", x), self.make_constant([axis]))

    def emit_shape(self, *parts):
        return self.emit_node("Concat", *(self.make_constant([p]) if isinstance(p, int) else p for p in parts), axis=0)

    def add_unary(self, x, axis):
        self.emit_op(x.shape, self.rng.choice(["Tanh", "Neg", "Relu", "Sin", "Identity"]), x)

    def add_binary(self, x, axis):
        other = self.pick(x.shape)
        if isinstance(x.shape[-1], int) and self.rng.random() < 0.4:
            other = self.make_weight(x.shape[-1])
        self.emit_op(x.shape, self.rng.choice(["Add", "Add", "Mul", "Sub", "Max"]), x, other)

    def add_product(self, x, axis):
        if isinstance(k := x.shape[-1], int):
            n = self.rng.choice([k, k, 2, 5, 6])
            if len(x.shape) == 2 and self.rng.random() < 0.5:
                self.emit_op((*x.shape[:-1], n), "Gemm", x, self.make_weight(n, k), self.make_weight(n), transB=1)
            else:
                self.emit_op((*x.shape[:-1], n), "MatMul", x, self.make_weight(k, n))
        elif len(x.shape) > 1:
            rank = len(x.shape)
            transposed = self.emit_node("Transpose", self.pick(x.shape), perm=[*range(rank - 2), rank - 1, rank - 2])
            self.emit_op((*x.shape[:-1], x.shape[-2]), "Tanh", self.emit_node("MatMul", x, transposed))

    def add_transpose(self, x, axis):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        self.emit_op(tuple(x.shape[i] for i in order), "Transpose", x, perm=order)

    def add_reshape(self, x, axis):
        sizes = [self.emit_size(x, i) for i in range(len(x.shape))]
        size = x.shape[axis]
        if size in (4, 6) and len(x.shape) < 4:
            self.emit_op(
                _replace_dim(x.shape, axis, 2, size // 2),
                "Reshape",
                x,
                self.emit_shape(*_replace_dim(sizes, axis, 2, -1)),
            )
        elif axis + 1 < len(x.shape):
            both = x.shape[axis : axis + 2]
            merged = both[0] * both[1] if all(isinstance(n, int) for n in both) else self.make_name("n")
            target = self.emit_shape(*sizes[:axis], -1, *sizes[axis + 2 :])
            flat = self.emit_op((*x.shape[:axis], merged, *x.shape[axis + 2 :]), "Reshape", x, target)
            if self.rng.random() < 0.5:
                self.emit_op(x.shape, "Reshape", self.emit_op(flat.shape, "Sin", flat), self.emit_node("Shape", x))

    def add_concat(self, x, axis):
        size = x.shape[axis] * 2 if isinstance(x.shape[axis], int) else self.make_name("n")
        self.emit_op(_replace_dim(x.shape, axis, size), "Concat", x, self.pick(x.shape), axis=axis)

    def add_dim_slice(self, x, axis):
        size = x.shape[axis]
        if size in (2, 4, 6) and self.rng.random() < 0.5:
            halves = [self.make_value(_replace_dim(x.shape, axis, size // 2)).name for _ in range(2)]
            self.emit_node("Split", x, outputs=halves, axis=axis, **{"num_outputs": 2} if self.opset >= 18 else {})
            return
        start, stop, step = self.rng.choice([(0, 2, 1), (-2, 99, 1), (0, 99, 2), (-1, -99, -1)])
        length = len(range(size)[start:stop:step]) if isinstance(size, int) else self.make_name("n")
        self.emit_op(
            _replace_dim(x.shape, axis, length),
            "Slice",
            x,
            *(self.make_constant([n]) for n in (start, stop, axis, step)),
        )

    def add_gather(self, x, axis):
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        indices = [self.rng.randrange(-size, size) for _ in range(3)]
        self.emit_op(_replace_dim(x.shape, axis, 3), "Gather", x, self.make_constant(indices), axis=axis)

    def add_reduction(self, x, axis):
        kind = self.rng.choice(["Sum", "Sum", "Max", "Min", "Mean", "L2", "LogSumExp"])
        keep = len(x.shape) == 1 or self.rng.random() < 0.6
        inputs, attributes = self.make_axes(13 if kind == "Sum" else 18, axis)
        shape = _replace_dim(x.shape, axis, *[1] * keep)
        reduced = self.emit_op(shape, f"Reduce{kind}", x, *inputs, keepdims=int(keep), **attributes)
        if keep and self.rng.random() < 0.5:
            self.emit_op(x.shape, "Expand", reduced, self.emit_node("Shape", x))

    def add_along_axis(self, x, axis):
        if self.rng.random() < 0.5:
            self.emit_op(x.shape, "Softmax", x, axis=axis)
        else:
            self.emit_op(x.shape, "CumSum", x, self.make_constant(axis), reverse=self.rng.randint(0, 1))

    def add_positions(self, x, axis):
        size = self.emit_node("Gather", self.emit_node("Shape", x), self.make_constant(len(x.shape) - 1))
        positions = self.emit_node(
            "Cast", self.emit_node("Range", self.make_constant(0), size, self.make_constant(1)), to=FLOAT
        )
        self.emit_op(x.shape, "Add", x, self.emit_node("Div", positions, self.emit_node("Cast", size, to=FLOAT)))

    def emit_condition(self, x):
        if self.rng.random() < 0.4:
            return "flag"
        total = self.emit_node(self.rng.choice(["ReduceSum", "ReduceMax"]), x, keepdims=0)
        return self.emit_node("Greater", total, self.make_constant(0.4321, np.float32))

    def make_body(self, inputs, outputs):
        return helper.make_graph(self.nodes, "body", inputs, outputs, self.weights)

    def emit_result(self, shape, bounded=False):
        """Return a value of `shape` that depends on the most recent value."""
        value, last = self.pick(shape), self.values[-1]
        if last.shape != shape:
            value = self.emit_op(shape, "Add", value, self.emit_node("ReduceMax", last, keepdims=0))
        return self.emit_op(shape, self.rng.choice(["Identity", "Tanh"]) if bounded else "Identity", value)

    def emit_if(self, x, axis):
        condition, first, sizes_differ = self.emit_condition(x), next(self.numbers), self.rng.random() < 0.3
        bodies, used = {}, []
        for name in ("then_branch", "else_branch"):
            branch = type(self)(self.rng, self.opset, self, count(first + 1))  # both use the same names
            branch.append_random_ops(self.rng.randint(0, 3))
            result = branch.emit_result(x.shape)
            if sizes_differ and name == "then_branch":
                result = branch.emit_op(_replace_dim(x.shape, axis, "longer"), "Concat", result, x, axis=axis)
            bodies[name] = branch.make_body([], [_make_value_info(result)])
            used.append(next(branch.numbers))
        while next(self.numbers) < max(used):
            pass
        self.emit_op(
            _replace_dim(x.shape, axis, self.make_name("n")) if sizes_differ else x.shape, "If", condition, **bodies
        )

    def emit_loop(self, x, axis):
        rng, inner, grows = self.rng, type(self)(self.rng, self.opset, self), self.rng.random() < 0.25
        counter, condition_in = _Value(self.make_name("t"), ()), _Value(self.make_name("t"), ())
        carry = inner.make_value(_replace_dim(x.shape, axis, self.make_name("n")) if grows else x.shape)
        inner.append_random_ops(rng.randint(1, 3))
        if grows:
            next_carry = inner.emit_op(
                _replace_dim(x.shape, axis, "longer"), "Concat", inner.emit_result(carry.shape), x, axis=axis
            )
        elif rng.random() < 0.3:
            next_carry = inner.emit_op(x.shape, "Add", carry, inner.emit_result(x.shape, bounded=True))
        else:
            next_carry = inner.emit_result(x.shape, bounded=True)
        by_count, by_condition = rng.choice([(True, False), (True, True), (False, True)])
        condition_out = inner.emit_node("Less", counter, inner.make_constant(2)) if by_condition else condition_in
        condition_out = inner.emit_node(
            "And", condition_out, inner.emit_condition(next_carry) if by_condition else condition_in
        )
        trips = rng.choice(["trips", self.make_constant(2)]) if by_count else ""
        start = (
            self.emit_condition(x)
            if by_count and by_condition
            else self.make_constant(True, bool)
            if by_condition
            else ""
        )
        always_runs = trips != "trips" and not (by_count and by_condition)
        stacked = [inner.emit_result(x.shape)] * (always_runs or self.edge_cases)
        inputs = [_make_value_info(counter, INT64), _make_value_info(condition_in, BOOL), _make_value_info(carry)]
        body = inner.make_body(
            inputs, [_make_value_info(_Value(condition_out, ()), BOOL), *map(_make_value_info, [next_carry, *stacked])]
        )
        shapes = [
            _replace_dim(x.shape, axis, self.make_name("n")) if grows else x.shape,
            *((self.make_name("n"), *x.shape) for _ in stacked),
        ]
        self.emit_node("Loop", trips, start, x, outputs=[self.make_value(shape).name for shape in shapes], body=body)

    def emit_scan(self, x, axis):
        if len(x.shape) < 2:
            return
        rng, shape = self.rng, _replace_dim(x.shape, axis)
        inputs, attributes = self.make_axes(18, axis)
        initial = self.emit_op(shape, "ReduceMax", x, *inputs, keepdims=0, **attributes)
        inner = type(self)(rng, self.opset, self)
        state, element = inner.make_value(shape), inner.make_value(shape)
        inner.emit_op(shape, "Add", state, element)
        inner.append_random_ops(rng.randint(0, 3))
        outputs = [inner.emit_result(shape, bounded=True), inner.emit_result(shape)]
        output_axis = rng.randrange(len(x.shape))
        results = [
            self.make_value(result_shape).name
            for result_shape in (shape, (*shape[:output_axis], x.shape[axis], *shape[output_axis:]))
        ]
        self.emit_node(
            "Scan",
            initial,
            x,
            outputs=results,
            body=inner.make_body(
                [_make_value_info(state), _make_value_info(element)], list(map(_make_value_info, outputs))
            ),
            num_scan_inputs=1,
            scan_input_axes=[axis - len(x.shape) * rng.randint(0, 1)],
            scan_output_axes=[output_axis],
            scan_input_directions=[rng.randint(0, 1)],
            scan_output_directions=[rng.randint(0, 1)],
        )
