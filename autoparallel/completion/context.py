"""`DistContext`, the public interface to planning. It collects a request and, once completed, exposes the plan."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from autoparallel.cluster import Cluster
from autoparallel.errors import InputError, suggest_name
from autoparallel.formats.ties import match_tie_patterns
from autoparallel.ir import Program
from autoparallel.plan import Plan, Request, Slot
from autoparallel.plan.frozen_dict import FrozenDict
from autoparallel.plan.request import parse_annotation
from autoparallel.plan.roles import ValueRole
from autoparallel.plan.sizes import parse_workloads
from autoparallel.plan.states import can_feed
from autoparallel.rules import OperatorDistAttr, Signature
from autoparallel.sharding import ProcessMesh, TensorDistAttr
from autoparallel.sharding.roles import PIPELINE, get_stage_count


class DistContext:
    """A program, a mesh and the user's annotations. `complete` adds the plan.

    Args:
        program: The model, from `load`.
        mesh: A `ProcessMesh`, or anything that its constructor accepts.
        dims: The sizes of dynamic dims to plan for. The programs stay valid for all sizes.
        objective: "latency" balances the weights across pipeline stages, and "throughput" balances their time.
        micro_batches: The number of micro-batches per step. By default it follows from each step's input sizes.
        cluster: The devices and links that the cost model assumes. The default is a fixed built-in cluster.
        workloads: Pairs of a relative weight and the `dims` of one workload, to plan for several sets of sizes at once.

    Attributes:
        node_stages: The pipeline stages that the model's own annotations assign to nodes.
        notes: Messages about the plan for the user. Changes to this list are reflected in `plan`.

    Raises:
        InputError: If an argument is invalid, or `micro_batches` exceeds 1 on a mesh without a pipeline axis.
    """

    def __init__(
        self,
        program: Program,
        mesh: ProcessMesh | str | int,
        dims: Mapping[str, int] | None = None,
        *,
        objective: str = "latency",
        micro_batches: int | None = None,
        cluster: Cluster | None = None,
        workloads: Iterable[tuple[float, Mapping[str, int]]] = (),
    ) -> None:
        if objective not in ("latency", "throughput"):
            raise InputError(f"objective must be 'latency' or 'throughput', got {objective!r}")
        self.program = program
        self.mesh = ProcessMesh(mesh)
        self.dims = dict(dims or {})
        self.workloads = parse_workloads(workloads)
        if micro_batches is not None and micro_batches < 1:
            raise InputError(f"micro_batches must be at least 1, got {micro_batches}")
        if (micro_batches or 1) > 1 and get_stage_count(self.mesh) == 1:
            raise InputError(f"micro-batches need a pipeline: add the axis {PIPELINE.name} to the mesh {self.mesh}")
        self.objective, self.micro_batches = objective, micro_batches
        self.cluster = cluster or Cluster()
        self.annotations: dict[ir.Value, str] = {}
        self.roles: dict[ir.Value, ValueRole] = {}
        self.ties: dict[ir.Value, ir.Value] = {}
        self.cuts: dict[str, list[ir.Value]] = {}
        self.node_stages: dict[ir.Node, int] = {}
        self.notes: list[str] = []
        self._plan: Plan | None = None
        self._patterns: dict[ir.Value, str] = {}  # the name or glob by which each value was annotated

    @property
    def plan(self) -> Plan | None:
        """The plan. It is None until the context is completed, and again after the request changes."""
        if self._plan is not None and self._plan.notes != tuple(self.notes):
            self._plan = replace(self._plan, notes=tuple(self.notes))
        return self._plan

    @plan.setter
    def plan(self, plan: Plan | None) -> None:
        self._plan, self.notes = plan, list(plan.notes) if plan else []

    def shard(self, name: str, layout: str | TensorDistAttr) -> None:
        """Annotate values with a layout.

        Args:
            name: The name of a value in any block, or a glob. An exact name takes precedence over a glob.
            layout: The layout, such as `"_,tp"`. The entry `?` leaves a dim to the planner.

        Raises:
            InputError: If nothing matches `name`, the layout does not fit, or it conflicts with an earlier annotation.
        """
        for value in self._find_values(name):
            annotation = parse_annotation(self.program, self.mesh, value, str(layout))
            previous_pattern = self._patterns.get(value)
            was_named, is_named = previous_pattern == value.name, name == value.name
            if previous_pattern is not None and was_named == is_named:
                if annotation != parse_annotation(self.program, self.mesh, value, self.annotations[value]):
                    raise InputError(f"'{value.name}' has two layouts: {self.annotations[value]} and {layout}")
            elif not was_named:
                self.annotations[value], self._patterns[value] = str(layout), name
                self.program.pinned.add(value)
        self.plan = None

    def cut(self, name: str) -> None:
        """End a pipeline stage at a value.

        Args:
            name: The name of the value, or a glob. Each distinct matching name ends one stage.

        Raises:
            InputError: If nothing matches `name`, or the mesh has too few stages.
        """
        values = self._find_values(name)
        names = dict.fromkeys([*self.cuts, *(value.name or "" for value in values)])
        if (required_stages := len(names) + 1) > get_stage_count(self.mesh):
            raise InputError(
                f"the mesh {self.mesh} has too few stages to cut at {', '.join(map(repr, names))}.\n"
                f"Give it the axis {PIPELINE.name}={required_stages}."
            )
        for value in values:
            self.cuts.setdefault(value.name or "", []).append(value)
            self.program.pinned.add(value)
        self.plan = None

    def declare(self, name: str, role: str) -> None:
        """Declare the role of model inputs, which the planner otherwise guesses.

        Args:
            name: The name of an input, or a glob.
            role: "batch", "weight" or "state".

        Raises:
            InputError: If `role` is invalid or no input matches `name`.
        """
        roles_by_name = {member.value: member for member in ValueRole}
        if role not in roles_by_name:
            raise InputError(f"role must be one of {', '.join(roles_by_name)}, got {role!r}")
        inputs = [value for value in self._find_values(name) if value in self.program.main_block.inputs]
        if not inputs:
            raise InputError(f"'{name}' is not an input of the model, so it cannot be declared as {role}")
        self.roles.update(dict.fromkeys(inputs, roles_by_name[role]))
        self.plan = None

    def tie(self, output: str, input_pattern: str) -> None:
        """Declare that an output stays on the ranks and becomes an input of the next step.

        Args:
            output: The name of the output, or a pattern as for `Session.tie`.
            input_pattern: The name of the input, or the corresponding pattern.

        Raises:
            InputError: If the names do not match, the types or shapes differ, or two outputs are tied to one input.
        """
        main, infos = self.program.main_block, self.program.facts.infos
        inputs, outputs = ({value.name or "": value for value in side} for side in (main.inputs, main.outputs))
        for output_name, input_name in match_tie_patterns(output, input_pattern, outputs, inputs):
            if not can_feed(infos[outputs[output_name]], infos[inputs[input_name]]):
                message = f"the output '{output_name}' cannot be tied to the input '{input_name}'"
                raise InputError(f"{message}: their types or shapes differ")
            if (previous := self.ties.setdefault(inputs[input_name], outputs[output_name])) is not outputs[output_name]:
                raise InputError(f"both '{previous.name}' and '{output_name}' are tied to the input '{input_name}'")
        self.plan = None

    def dist_attr(self, subject: str | ir.Value | ir.Node) -> TensorDistAttr | OperatorDistAttr | None:
        """Return the planned layout of a value, or the planned layouts of a node.

        Args:
            subject: A value, a node, or a name or glob, which selects the first matching value.

        Returns:
            A `TensorDistAttr` for a value, an `OperatorDistAttr` for a node, or None if the context is not complete. If
            several stages compute a value, `stage` is the first of them.

        Raises:
            InputError: If no value matches the name.
        """
        if isinstance(subject, str):
            subject = self._find_values(subject)[0]
        if (plan := self.plan) is None:
            return None
        if isinstance(subject, ir.Value):
            replicated = TensorDistAttr.replicated(self.mesh, self.program.facts.infos[subject].shape)
            return replace(plan.values.get(subject, replicated), stage=min(plan.get_stages(subject), default=0))
        return plan.ops.get(subject) or self._derive_op_attr(plan, subject)

    def build_request(self) -> Request:
        """Return an immutable snapshot of the request. Later changes to the context do not affect it."""
        return Request(
            program=self.program,
            mesh=self.mesh,
            cluster=self.cluster,
            dims=FrozenDict(self.dims),
            objective=self.objective,
            micro_batches=self.micro_batches,
            annotations=FrozenDict(self.annotations),
            roles=FrozenDict(self.roles),
            ties=FrozenDict(self.ties),
            workloads=self.workloads,
            cuts=FrozenDict({name: tuple(values) for name, values in self.cuts.items()}),
            node_stages=FrozenDict(self.node_stages),
        )

    def with_mesh(self, mesh: ProcessMesh) -> DistContext:
        """Return a context with the same request on another `mesh`, and without a plan."""
        other = DistContext(self.program, mesh, self.dims, objective=self.objective, cluster=self.cluster)
        other.annotations, other.roles = dict(self.annotations), dict(self.roles)
        other.cuts = {name: list(values) for name, values in self.cuts.items()}
        other.micro_batches, other.workloads, other.ties = self.micro_batches, self.workloads, dict(self.ties)
        return other

    def _derive_op_attr(self, plan: Plan, node: ir.Node) -> OperatorDistAttr:
        """Return the attribute of a node that has no strategy: control flow, or a dead node, which is replicated."""
        replicated = OperatorDistAttr.replicated(Signature.replicated(self.program.facts.ops[node]), self.mesh)
        inputs = (plan.required.get(Slot(node, index)) for index in range(len(node.inputs)))
        planned = (*inputs, *map(plan.produced.get, node.outputs))
        layouts = [layout or default for layout, default in zip(planned, replicated.tensors) if default]
        return replace(replicated, layouts=tuple(dim for layout in layouts for dim in layout.dims))

    def _find_values(self, name: str) -> list[ir.Value]:
        values = list(self.program.values())
        matches = [value for value in values if value.name == name]
        matches = matches or [value for value in values if fnmatch.fnmatchcase(value.name or "", name)]
        if not matches:
            hint = suggest_name(name, (value.name or "" for value in values))
            raise InputError(f"no value is named '{name}'. {hint}")
        return matches
