"""The result of partitioning: a program for each rank."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from autoparallel.compiler.concurrency import prove_concurrency
from autoparallel.compiler.io_specs import build_input_specs, build_output_specs
from autoparallel.compiler.memory_profile import build_memory_profile
from autoparallel.compiler.output_directory import has_rank_programs, write_model, write_models
from autoparallel.compiler.output_files import ProgressCallback, write_files
from autoparallel.compiler.ragged import find_ragged_attention
from autoparallel.compiler.source_directory import SourceDirectory
from autoparallel.compiler.training_summary import CompiledStep, build_training_manifest, summarize_training
from autoparallel.completion import DistContext
from autoparallel.errors import InputError, escape_control_characters
from autoparallel.formats.concurrency import Concurrency
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_metadata import SourceDescription
from autoparallel.gc_tuning import reduce_gc_frequency
from autoparallel.partitioner import RankProgram
from autoparallel.partitioner.assumptions import collect_input_assumptions
from autoparallel.partitioner.checks.agreement import check_agreement
from autoparallel.plan import Plan
from autoparallel.planner import get_plan
from autoparallel.report import Summary, summarize
from autoparallel.report.hints import Invocation
from autoparallel.report.page import render_page, wrap_in_iframe
from autoparallel.report.record_builder import record_plan
from autoparallel.report.text import format_bytes


@dataclass
class Parts(Sequence[RankProgram]):
    """The result of `partition`: a sequence in which `parts[n]` is the program of rank n.

    With `plan_only`, only the first rank of each stage has a program. For a directory of models, the sequence has the
    programs of the largest model, and `save` writes all models.

    Attributes:
        context: The source program with its annotations and plan.
        programs: The rank programs.
        applied_passes: The names of the passes that have run, in order.
        models: For a directory of models, the `Parts` of each model by name.
    """

    context: DistContext
    programs: list[RankProgram]
    applied_passes: list[str] = field(default_factory=list)
    _invocation: Invocation = field(default_factory=Invocation)
    models: Mapping[str, Parts] = field(default_factory=dict)
    _source: SourceDirectory | None = None
    _training: CompiledStep | None = None
    _available_bytes: float | None = None  # what the other models of a directory leave of the memory limit

    def __post_init__(self) -> None:
        self._original_plan = self.context.plan

    @property
    def _plan(self) -> Plan:
        """The plan that the programs were built from, even if the context has been annotated since."""
        current = self.context.plan  # may have more notes than the original
        if current and self._original_plan and current.sharded is self._original_plan.sharded:
            return current
        return self._original_plan or get_plan(self.context)

    def __getitem__(self, rank: int) -> RankProgram:  # type: ignore[override]
        return self.programs[rank]

    def __iter__(self) -> Iterator[RankProgram]:
        return iter(self.programs)

    def __len__(self) -> int:
        return len(self.programs)

    def __str__(self) -> str:
        return "\n\n".join(f"rank {program.rank_id}\n{program}" for program in self.programs)

    def __repr__(self) -> str:
        sections = [str(self.summary)]
        if len(self.models) > 1:
            sections = [f"{escape_control_characters(name)}\n{parts.summary}\n" for name, parts in self.models.items()]
            peak = format_bytes(predict_combined_peak(self.models.values()))
            sections.append(f"With all of them loaded, the predicted peak is {peak}.")
        if self._source and self._source.variants:
            names = escape_control_characters(", ".join(file.name for file in self._source.variants))
            sections.append(f"Left out as other forms of these models, which --file would choose: {names}.")
        return "\n".join(sections)

    def _repr_html_(self) -> str:
        record = record_plan(self._plan, self.programs, self.summary, self._invocation)
        return wrap_in_iframe(render_page(record, "Plan"))

    @property
    def summary(self) -> Summary:
        """The summary of the plan, as the `partition` command prints it."""
        training = summarize_training(self._training, self._plan) if self._training else None
        return summarize(self._plan, self.programs, training)

    @property
    def has_micro_batches(self) -> bool:
        """Whether this is a training step that sums its gradients over micro-batches."""
        return self._plan.sharded.accumulates

    @property
    def _has_all_ranks(self) -> bool:
        return len(self) == self.context.mesh.size

    def check(self) -> None:
        """Check that the ranks agree on all communication, and therefore cannot deadlock.

        Raises:
            AutoParallelError: If the ranks disagree.
        """
        if self._has_all_ranks:
            check_agreement(self.programs)

    def save_plan(self, folder: str | os.PathLike[str]) -> None:
        """Write only the files that `explain` reads. This also works for a result of `plan_only`.

        Args:
            folder: The output directory. If it holds rank programs, this warns and writes nothing.
        """
        if has_rank_programs(Path(folder)):
            warnings.warn(f"{folder} holds rank programs, so the plan was not written there.", stacklevel=2)
        else:
            self._write(Path(folder), Parts._write_plan)

    @reduce_gc_frequency()
    def save(self, folder: str | os.PathLike[str], *, progress: ProgressCallback = lambda step: None) -> None:
        """Write the output directory, replacing a previous output atomically. Other files there are unchanged.

        Args:
            folder: The output directory. It is created if it does not exist.
            progress: Called with a description of each step.

        Raises:
            InputError: If this is a result of `plan_only`, or it would replace a file that autoparallel did not write.
            AutoParallelError: If the directory cannot be written.
        """
        if not self._has_all_ranks:
            raise InputError("this is only a plan, without the programs of most ranks; partition without plan_only")
        self._write(Path(folder), partial(Parts._write_programs, progress=progress))

    def _write(self, directory: Path, write: Callable[[Parts, Path], None]) -> None:
        if self._source is None:
            write_model(directory, partial(write, self))
            return
        largest = next(iter(self.models))  # a pass may have been applied to `self` since
        models = {**self.models, largest: self}
        write_models(directory, {name: partial(write, parts) for name, parts in models.items()}, self._source)

    def _write_plan(self, directory: Path) -> None:
        record = record_plan(self._plan, self.programs, self.summary, self._invocation)
        manifest = Manifest(self._plan.mesh, (), (), {}, {}, plan=self.summary.to_json())
        write_files(directory, [], manifest, record.to_json(), lambda step: None)

    def _write_programs(self, directory: Path, progress: ProgressCallback) -> None:
        self.check()
        plan, summary = self._plan, self.summary
        inputs, outputs = build_input_specs(plan, self.programs), build_output_specs(plan, self.programs)
        step = self._training
        manifest = Manifest(
            mesh=plan.mesh,
            inputs=inputs,
            outputs=outputs,
            size_inputs={symbol: name for program in self.programs for symbol, name in program.size_inputs.items()},
            files={},
            assumptions=tuple(collect_input_assumptions(plan).values()),
            plan=summary.to_json(),
            listed_weights=plan.program.listed_weights,
            description=plan.program.description or SourceDescription(),
            concurrency=Concurrency() if step else prove_concurrency(plan, self.programs, inputs, outputs),
            training=build_training_manifest(step, plan, self.programs) if step else None,
            ragged_attention=None if step else find_ragged_attention(plan.program),
            memory=build_memory_profile(plan, inputs, self._available_bytes),
        )
        if not step:
            ties = {str(old.name): str(new.name) for old, new in plan.request.states.items()}
            manifest = manifest.record_states(ties)
        record = record_plan(plan, self.programs, summary, self._invocation)
        source = step.prepared.source if step else None
        write_files(directory, self.programs, manifest, record.to_json(), progress, source)


def get_resident_bytes(parts: Parts) -> float:
    """Return the maximum bytes of the model that a rank holds between steps."""
    return max(stage.weights + stage.program for stage in parts._plan.prediction.footprints)


def predict_combined_peak(models: Collection[Parts]) -> int:
    """Return the peak bytes of a rank that has loaded all `models`, and runs one at a time."""
    step_bytes = max(parts._plan.prediction.max_peak_bytes - get_resident_bytes(parts) for parts in models)
    return math.ceil(sum(map(get_resident_bytes, models)) + step_bytes)
