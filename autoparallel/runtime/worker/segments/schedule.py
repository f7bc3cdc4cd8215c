"""Splits a block into segments of compute nodes, and the communication between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from onnx import NodeProto

from autoparallel.formats.communication import DOMAIN
from autoparallel.onnx_graph.traversal import get_consumed_names, has_communication, is_asynchronous


@dataclass(frozen=True)
class ScheduledStep:
    """A run of compute nodes, or one communicating node. An asynchronous node has two steps: a start and a wait."""

    nodes: list[NodeProto]
    kind: Literal["compute", "communicate", "start", "wait"]
    inputs: list[str]  # the values that it consumes from other steps
    outputs: list[str]


def build_schedule(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[ScheduledStep]:
    """Return the steps that compute `outputs`, in program order. Dead nodes are dropped unless they communicate."""
    required, live_nodes = set(outputs), []
    for node in reversed(nodes):
        if has_communication(node) or not required.isdisjoint(node.output):
            required.update(get_consumed_names(node))
            live_nodes.append(node)
    steps = []
    for communicates, group in groupby(reversed(live_nodes), has_communication):
        for step_nodes in [[node] for node in group] if communicates else [list(group)]:
            produced = dict.fromkeys(name for node in step_nodes for name in node.output if name)
            consumed = dict.fromkeys(name for node in step_nodes for name in get_consumed_names(node))
            inputs = [name for name in consumed if name not in produced]
            steps.append(ScheduledStep(step_nodes, "communicate" if communicates else "compute", inputs, [*produced]))
    return _insert_waits(steps)


def _insert_waits(steps: Sequence[ScheduledStep]) -> list[ScheduledStep]:
    """Wait for each asynchronous node just before the first step that consumes its result, or else at the end."""
    ordered: list[ScheduledStep] = []
    waits: list[ScheduledStep] = []
    for step in steps:
        for wait in [wait for wait in waits if not set(wait.outputs).isdisjoint(step.inputs)]:
            waits.remove(wait)
            ordered.append(wait)
        if is_asynchronous(step.nodes[0]):
            task = f"{step.outputs[0]}/{DOMAIN}/task"
            waits.append(replace(step, kind="wait", inputs=[task]))
            step = replace(step, kind="start", outputs=[task])
        ordered.append(step)
    return ordered + waits
