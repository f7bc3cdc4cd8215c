"""Appends the loss, the backward pass and the update to a prepared program."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import batched
from typing import Literal

import onnx_ir as ir

from autoparallel.autodiff import GraphBuilder, NoGradientError, SymbolicTensor, differentiate, find_active_values
from autoparallel.compiler.training_step.losses import build_loss
from autoparallel.compiler.training_step.master_weights import MasterWeight, check_slice_coverage, create_master_weights
from autoparallel.compiler.training_step.optimizers import build_update
from autoparallel.compiler.training_step.preparation import PreparedModel
from autoparallel.compiler.training_step.statistics import build_batch_sums, build_statistics_update, copy_statistics
from autoparallel.errors import InputError
from autoparallel.formats.communication import SECTION
from autoparallel.formats.training import LOSS, SQUARED_NORM, Coefficient, OptimizerSpec, Phase, WeightSlice, WeightSpec
from autoparallel.ir import Program, TensorInfo
from autoparallel.ir.training_step import ANCHOR, TrainableParameter, TrainingStepInfo, get_anchor


@dataclass(frozen=True)
class BuiltStep:
    step: TrainingStepInfo
    weights: tuple[WeightSpec, ...]


def build_step(program: Program, prepared: PreparedModel, may_have_stages: bool) -> BuiltStep:
    """Append the loss, the backward pass and the update to `program`.

    If `may_have_stages`, each consumer's term of a gradient is kept separate until the end of the step, because the
    consumers may be on different pipeline stages.
    """
    masters, graph = create_master_weights(program, prepared.trained), program.model.graph
    statistics = {master.source_name: master for master in create_master_weights(program, prepared.statistic_names)}
    builder = _StepBuilder(program, prepared.options.optimizer)
    output = graph.outputs.pop()
    with builder.enter_phase(Phase.FORWARD, "loss"):
        loss_scale = builder.get_coefficient(Coefficient.LOSS_WEIGHT)
        loss_term, cotangent = build_loss(builder, prepared.loss, output, loss_scale)
        loss = builder.insert_sum([loss_term.cast(ir.DataType.FLOAT)])
    terms = builder.build_backward(output, cotangent, masters)
    for master in (master for master in masters if not terms[master.value]):
        master.freeze()
    if not (masters := [master for master in masters if terms[master.value]]):
        raise InputError(f"the output '{prepared.loss.output}' does not depend on any trained weight")
    check_slice_coverage(masters, prepared.trained)
    trackers = [
        builder.track_statistics(layer.outputs, [statistics[layer.mean].value, statistics[layer.variance].value])
        for layer in prepared.statistics
    ]
    parameters = []
    for master in masters:
        groups = [[term] for term in terms[master.value]] if may_have_stages else [terms[master.value]]
        with builder.enter_phase(Phase.BACKWARD, f"{master.value.name}/gradient"):
            parameters.append(_create_parameter(master.value, {}, list(map(builder.insert_sum, groups))))
    with builder.enter_phase(Phase.REDUCE, "step"):
        builder.add_output(builder.wrap_value(loss.outputs[0]), LOSS)
    for tracker in trackers:
        with builder.enter_phase(Phase.REDUCE, f"{tracker.weight.name}/statistics") as tracker.gradient_sums:
            for node in tracker.gradient_terms:
                builder.wrap_value(node.outputs[0]).op("Identity")
    totals, squares = zip(*map(builder.reduce_gradient, parameters))
    with builder.enter_phase(Phase.REDUCE, "step") as norm:
        builder.add_output(builder.add_all(squares), SQUARED_NORM)
    for parameter, total in zip(parameters, totals):
        builder.update_parameter(parameter, total)
    for layer, tracker in zip(prepared.statistics, trackers):
        builder.update_statistics(layer.outputs, tracker)
    program.main_block.remove_dead_nodes(program.pinned)
    program.invalidate_facts()
    weights = (*_describe_weights(prepared, masters, parameters), *_describe_statistics(statistics.values(), trackers))
    return BuiltStep(TrainingStepInfo([*parameters, *trackers], loss, norm), weights)


def _create_parameter(weight: ir.Value, states: dict[ir.Value, ir.Value], terms: list[ir.Node]) -> TrainableParameter:
    return TrainableParameter(weight, states, terms, gradient_sums=[], norm_nodes=[], update_nodes=[], weight_copies=[])


class _StepBuilder(GraphBuilder):
    def __init__(self, program: Program, optimizer: OptimizerSpec) -> None:
        super().__init__(program)
        self._optimizer = optimizer
        self._backward_indices: dict[ir.Node, int] = {}  # each node's index in the backward pass
        self.get_coefficient: Callable[[Coefficient], SymbolicTensor] = cache(self._add_coefficient)

    @contextmanager
    def enter_phase(self, phase: Phase, prefix: str) -> Iterator[list[ir.Node]]:
        """Tag new nodes with `phase`. On exit, the yielded list holds them."""
        last, nodes = next(reversed(self.graph), None), list[ir.Node]()
        with self.use_scope(prefix, {SECTION: phase.value}):
            yield nodes
        nodes += self.get_nodes_after(last)

    def add_input(self, name: str, info: TensorInfo) -> SymbolicTensor:
        """Add a graph input with the static shape of `info`."""
        shape = [size for size in info.shape or () if isinstance(size, int)]
        value = ir.val(self.make_unique_name(name), info.dtype, shape)
        self.set_info(value, info)
        self.graph.inputs.append(value)
        return self.wrap_value(value)

    def add_output(self, tensor: SymbolicTensor, name: str) -> None:
        value = tensor.op("Identity").value
        value.name = self._reserve_name(name)
        self.graph.outputs.append(value)

    def build_backward(
        self, output: ir.Value, cotangent: SymbolicTensor, masters: Sequence[MasterWeight]
    ) -> dict[ir.Value, list[SymbolicTensor]]:
        try:
            with self.enter_phase(Phase.BACKWARD, "step") as nodes:
                terms = differentiate(self, {output: cotangent}, [master.value for master in masters])
        except NoGradientError as error:
            raise InputError(f"{error}.\n{self._suggest_freeze(error.node, masters)}") from None
        self._backward_indices = {node: index for index, node in enumerate(nodes)}
        return terms

    def insert_sum(self, terms: Sequence[SymbolicTensor]) -> ir.Node:
        """Return an Identity of the sum of `terms`, right after the last term so that it can be reduced early."""
        producers = (node for term in terms if (node := term.value.producer()) in self._backward_indices)
        last = max(producers, key=self._backward_indices.__getitem__, default=None)
        end = next(reversed(self.graph), None)
        with self.use_scope("sum", {ANCHOR: get_anchor(last)} if last else {}):
            self.add_all(terms).op("Identity")
        nodes = self.get_nodes_after(end)
        if last:
            self.graph.remove(nodes)
            self.graph.insert_after(last, nodes)
        return nodes[-1]

    def reduce_gradient(self, parameter: TrainableParameter) -> tuple[SymbolicTensor, SymbolicTensor]:
        """Return the total gradient of `parameter`, and the sum of its squares."""
        prefix = f"{parameter.weight.name}/gradient"
        with self.enter_phase(Phase.REDUCE, prefix) as parameter.gradient_sums:
            total = self.add_all(self.wrap_value(node.outputs[0]) for node in parameter.gradient_terms).op("Identity")
        with self.enter_phase(Phase.REDUCE, prefix) as parameter.norm_nodes:
            # Row by row: one long sum in float32 would lose its later terms.
            rows = total.reduce("SumSquare", [-1], False) if total.rank else total * total
            square = rows.sum().cast(ir.DataType.FLOAT)
        return total, square

    def update_parameter(self, parameter: TrainableParameter, gradient: SymbolicTensor) -> None:
        weight = self.wrap_value(parameter.weight)
        name = parameter.weight.name
        states = [weight, *(self.add_input(f"{name}/{moment}", weight.info) for moment in self._optimizer.moments)]

        def get_coefficient(coefficient: Coefficient) -> SymbolicTensor:
            return self.get_coefficient(coefficient).cast(weight.dtype)

        with self.enter_phase(Phase.UPDATE, f"{name}/update") as parameter.update_nodes:
            next_states = build_update(self._optimizer, states, gradient, get_coefficient)
        self._add_next_values(parameter, states, next_states)

    def track_statistics(self, outputs: Sequence[str], states: Sequence[ir.Value]) -> TrainableParameter:
        """Write the batch sums of the BatchNormalization nodes with these first `outputs`, which share `states`.

        The sums are the result's `gradient_terms`, so they are accumulated over micro-batches like a gradient.
        """
        terms = []
        for node in map(self._find_producer, outputs):
            copy_statistics(self, node)
            anchor = get_anchor(node)
            with (
                self.use_scope(anchor, {ANCHOR: anchor}),
                self.enter_phase(Phase.BACKWARD, f"{anchor}/statistics") as nodes,
            ):
                sums = build_batch_sums(self, node, self.wrap_value(states[0]).dim(0))
                terms += [self.insert_sum([term]) for term in sums]
            # Next to the node's gradient, which keeps the same input in memory.
            if first := next((backward for backward in self._backward_indices if get_anchor(backward) == anchor), None):
                self.graph.remove(nodes)
                self.graph.insert_before(first, nodes)
        return _create_parameter(states[0], dict(zip(states, states)), terms)

    def update_statistics(self, outputs: Sequence[str], tracker: TrainableParameter) -> None:
        """Write the next values of the states of `tracker`, which `track_statistics` returned for `outputs`."""
        with self.enter_phase(Phase.UPDATE, f"{tracker.weight.name}/update") as tracker.update_nodes:
            states = next_states = list(map(self.wrap_value, tracker.states))
            totals = (self.wrap_value(node.outputs[0]) for node in tracker.gradient_sums)
            for output, sums in zip(outputs, batched(totals, len(tracker.gradient_sums) // len(outputs), strict=True)):
                next_states = build_statistics_update(self._find_producer(output), next_states, sums)
        self._add_next_values(tracker, states, next_states)

    def _add_next_values(
        self, parameter: TrainableParameter, states: Sequence[SymbolicTensor], next_states: Sequence[SymbolicTensor]
    ) -> None:
        for old, new in zip(states, next_states):
            new.value.name = self.make_unique_name(f"{old.value.name}/next")
            parameter.states[old.value] = new.value
            self.graph.outputs.append(new.value)

    def _find_producer(self, output: str) -> ir.Node:
        return next(node for node in self.graph if node.outputs[0].name == output)

    def _add_coefficient(self, coefficient: Coefficient) -> SymbolicTensor:
        tensor = self.add_input("coefficient", TensorInfo(ir.DataType.FLOAT, ()))
        tensor.value.name = self._reserve_name(coefficient.value)
        return tensor

    def _reserve_name(self, name: str) -> str:
        if self.make_unique_name(name) != name:
            raise InputError(f"the model has a value named '{name}', which is reserved in a training step")
        return name

    def _suggest_freeze(self, node: ir.Node | None, masters: Sequence[MasterWeight]) -> str:
        """Return a hint that names the weights whose gradients would pass through `node`."""
        assert node is not None
        forward = [other for other in self.graph if SECTION not in other.metadata_props]
        prefix, results = forward[: forward.index(node) + 1], set(node.outputs)
        upstream = (master for master in masters if find_active_values(prefix, [master.value], self.infos) & results)
        names = dict.fromkeys(master.source_name for master in upstream)
        if len(names) == len({master.source_name for master in masters}):
            return "It depends on all trained weights, so no --freeze avoids it. Export the model without that op."
        flags = " ".join(f"--freeze {shlex.quote(name)}" for name in names)
        return f"To train without the weights that it depends on, give {flags}"


def _describe_weights(
    prepared: PreparedModel, masters: Sequence[MasterWeight], parameters: Sequence[TrainableParameter]
) -> Iterator[WeightSpec]:
    slices: dict[str, list[WeightSlice]] = {}
    dtypes = {master.source_name: _get_dtype_name(master) for master in masters}
    for master, parameter in zip(masters, parameters):
        inputs, outputs = (tuple(value.name or "" for value in side) for side in zip(*parameter.states.items()))
        slices.setdefault(master.source_name, []).append(WeightSlice(inputs, outputs, *master.bounds))
    return (WeightSpec(name, prepared.trained[name], dtypes[name], tuple(slices[name])) for name in slices)


def _describe_statistics(masters: Iterable[MasterWeight], trackers: list[TrainableParameter]) -> Iterator[WeightSpec]:
    next_names = {old: new.name or "" for tracker in trackers for old, new in tracker.states.items()}
    for master in masters:
        weight_slice = WeightSlice((master.value.name or "",), (next_names[master.value],))
        shape = tuple(master.initial_tensor.shape.numpy())
        yield WeightSpec(master.source_name, shape, _get_dtype_name(master), (weight_slice,), is_statistic=True)


def _get_dtype_name(master: MasterWeight) -> Literal["float32", "float64"]:
    return "float64" if master.value.dtype == ir.DataType.DOUBLE else "float32"
