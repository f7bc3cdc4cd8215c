"""Compiles a program, at load time, into a list of segments and communication calls."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from autoparallel.errors import AutoParallelError
from autoparallel.formats.communication import DOMAIN
from autoparallel.formats.metadata import ASSUMPTION
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.traversal import check_arity, describe_node, get_metadata, get_subgraphs, is_barrier
from autoparallel.onnx_graph.value_types import make_tensor_type, strip_shape
from autoparallel.runtime.protocol.messages import Event, Values
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.segments.builder import Frame, SegmentBuilder, StepFunction
from autoparallel.runtime.worker.segments.communication import TOKEN_OPS, GroupRegistry
from autoparallel.runtime.worker.segments.control_flow import BlockFunction, compile_control_flow
from autoparallel.runtime.worker.segments.schedule import ScheduledStep, build_schedule

_TIMELINE = f"{DOMAIN}/timeline"  # the frame's key for the list of events, which is None unless tracing


@dataclass(frozen=True)
class _Block:
    inputs: list[str]
    steps: list[tuple[StepFunction, list[str], tuple[str, str]]]  # with the values to free, and the timeline event
    outputs: list[str]
    live_at_end: list[str]

    def __call__(self, frame: Frame, arguments: Sequence[Value]) -> list[Value]:
        frame.update(zip(self.inputs, arguments))
        timeline = frame[_TIMELINE]
        for step, dead_values, event in self.steps:
            try:
                if timeline is None:
                    step(frame)
                else:
                    start = time.time_ns()
                    step(frame)
                    timeline.append((*event, start, time.time_ns()))
            except AutoParallelError as error:
                if event[0] == "communication":
                    raise type(error)(f"{event[1]}: {error}") from error
                raise
            for name in dead_values:
                del frame[name]
        results = [frame[name] for name in self.outputs]
        for name in self.live_at_end:
            del frame[name]
        return results


class SegmentedProgram:
    """A program on the segment executor. Names are unique across blocks, so all blocks share one frame of values."""

    keeps_on_device = False

    def __init__(
        self, model: ModelProto, groups: GroupRegistry, factory: OrtSessionFactory, temp_directory: Path | None
    ) -> None:
        self._groups = groups
        self._constants: Frame = {"": None}  # "" is an omitted input
        self._block = self._compile(model.graph, SegmentBuilder(model, factory, temp_directory))

    def run(
        self, feeds: Values, fetches: Sequence[str], resident: Collection[str], timeline: list[Event] | None
    ) -> dict[str, Value]:
        """Return all outputs, regardless of `fetches`."""
        try:
            arguments = [feeds[name] for name in self._block.inputs]
        except KeyError as error:
            raise AutoParallelError(f"the program's input {error} has no feed") from None
        with np.errstate(all="ignore"):  # as in ONNX Runtime, an overflow or a NaN is not an error
            results = self._block({**self._constants, _TIMELINE: timeline}, arguments)
        return dict(zip(self._block.outputs, results))

    def run_in_place(self, feeds: Values, outputs: Sequence[str], aliases: Mapping[str, str]) -> dict[str, Value]:
        return self.run(feeds, outputs, (), None)

    def flush(self) -> None:
        self._groups.world.communicator.flush()

    def _compile(self, graph: GraphProto, builder: SegmentBuilder) -> _Block:
        constants = builder.constants
        inputs = [value.name for value in graph.input if value.name not in constants]
        outputs = [value.name for value in graph.output]
        nodes = [node for node in graph.node if not any(name in constants for name in node.output)]
        checks = [node.output[0] for node in nodes if _is_assumption_check(node)]  # they run even without a consumer
        schedule = build_schedule(nodes, outputs + checks)
        last_consumer = {name: index for index, step in enumerate(schedule) for name in step.inputs}
        last_consumer |= dict.fromkeys(outputs + checks, len(schedule))

        functions: list[StepFunction] = []
        dead_values: list[list[str]] = [[] for _ in range(len(schedule) + 1)]
        for name in inputs:
            dead_values[last_consumer.get(name, 0)].append(name)
        for index, step in enumerate(schedule):
            produced = step.outputs
            if step.kind == "compute":
                produced = [name for name in produced if name in last_consumer]
                functions.append(builder.build(step.nodes, step.inputs, produced))
            else:
                functions.append(self._compile_communication(step, builder))
            for name in produced:
                dead_values[last_consumer.get(name, index)].append(name)
        self._evaluate_constants(outputs, builder)
        steps = list(zip(functions, dead_values, map(_describe_step, schedule)))
        return _Block(inputs, steps, outputs, dead_values[-1])

    def _evaluate_constants(self, names: Sequence[str], builder: SegmentBuilder) -> None:
        for name in names:
            if name in builder.constants and name not in self._constants:
                self._constants[name] = builder.evaluate(name)

    def _compile_communication(self, step: ScheduledStep, builder: SegmentBuilder) -> StepFunction:
        (node,) = step.nodes
        inputs, outputs = list(node.input), list(node.output)
        self._evaluate_constants(inputs, builder)
        if node.domain != DOMAIN:
            function = compile_control_flow(node, lambda body: self._compile(body, builder), builder)
            return _make_step_function(function, inputs, outputs)
        _set_result_types(node, builder)
        if is_barrier(node):  # the schedule has already waited for its inputs
            return _make_step_function(lambda _, values: values, inputs, outputs)
        if step.kind == "wait":
            return _make_step_function(lambda _, wait_functions: wait_functions[0](), step.inputs, outputs)
        start = self._groups.bind(node)
        if step.kind == "start":
            return _make_step_function(lambda _, values: [start(*values)], inputs, step.outputs)
        return _make_step_function(lambda _, values: start(*values)(), inputs, outputs)


def _is_assumption_check(node: NodeProto) -> bool:
    nested_nodes = (inner for body in get_subgraphs(node) for inner in body.node)
    return get_metadata(node, ASSUMPTION) is not None or any(map(_is_assumption_check, nested_nodes))


def _make_step_function(call: BlockFunction, inputs: Sequence[str], outputs: Sequence[str]) -> StepFunction:
    def run_step(frame: Frame) -> None:
        frame.update(zip(outputs, call(frame, [frame[name] for name in inputs])))
        frame[""] = None  # an omitted output must not become an omitted input's value

    return run_step


def _set_result_types(node: NodeProto, builder: SegmentBuilder) -> None:
    """Give each undeclared result of `node` the element type of the input at the same index."""
    if node.op_type in TOKEN_OPS:
        builder.types.setdefault(node.output[0], make_tensor_type(TensorProto.INT64))
        return
    check_arity(node)
    for name, source in zip(node.output, node.input):
        if source:
            builder.types.setdefault(name, strip_shape(builder.get_type(source)))


def _describe_step(step: ScheduledStep) -> tuple[str, str]:
    """Return the category and the name of the timeline event of `step`."""
    node = step.nodes[-1]
    if step.kind == "compute":
        return "compute", f"{len(step.nodes)} ops up to {describe_node(node)}"
    if node.domain != DOMAIN or is_barrier(node):
        return "control", describe_node(node)
    return "communication", describe_node(node) if step.kind == "communicate" else f"{step.kind} {describe_node(node)}"
