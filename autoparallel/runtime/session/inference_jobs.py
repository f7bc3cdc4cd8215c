"""The jobs that run a model: one request, whole or in parts, or several requests that are merged into one batch."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from autoparallel.formats.model_io import Shapes
from autoparallel.formats.values import Value
from autoparallel.runtime.executor.jobs import Commands, Job, JobContext, RankGroup, Responses
from autoparallel.runtime.protocol.messages import RunStep
from autoparallel.runtime.protocol.shared_buffers import SharedBuffer
from autoparallel.runtime.session.batch_splitting import RowSplitter, needs_parts, plan_row_parts
from autoparallel.runtime.session.model import Model, Placement


class InferenceJob(Job):
    """One request, whose result is the list of outputs. The arguments are validated by `ModelIO.split`."""

    placements: Sequence[Placement]
    is_traced = False

    def __init__(
        self,
        model: Model,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        last_position: Collection[str] = (),
        resident_shapes: Shapes | None = None,
        default_outputs: Sequence[str] | None = None,
    ) -> None:
        self.model, self._feeds = model, feeds
        self._split_arguments = outputs, resident_shapes, default_outputs, last_position
        self._placement = model.replicas[0]
        self.request = self._placement.io.split(feeds, *self._split_arguments)
        self.row_count = model.count_rows(self.request)
        self.placements = model.choose_placements(self.request)
        if model.batch_shard_count > 1 and self.row_count > 1:
            self.idle_placement = model.full_placement
        self._buffer: SharedBuffer | None = None

    def copy_feeds(self) -> None:
        """Copy the feeds, so that the caller may modify them while the job is queued."""
        self._feeds = copy.deepcopy(dict(self.request.values))
        for name in self.request.io_plan.vector_inputs:  # validated as scalars, but they determine the outputs' shapes
            self._feeds[name] = self._feeds[name].reshape(1)
        self.request = self._placement.io.split(self._feeds, *self._split_arguments)

    def enable_merging(self) -> None:
        """Allow merging with requests that differ only in their rows. Inputs without rows must be equal."""
        model, plan = self.model, self.request.io_plan
        if model.manifest.concurrency.dependent_rows or plan.vector_inputs or not self.row_count:
            return
        sliced_specs = (spec for spec in model.manifest.outputs if spec.name in plan.last_position)
        position_dims = [spec.shape[-2] for spec in sliced_specs if spec.shape]
        if model.batch_symbol in position_dims:  # only the last row of the last request would be returned
            return
        sizes = [item for item in plan.sizes.items() if item[0] != model.batch_symbol]
        shared = [(name, a.tobytes()) for name, a in self.request.values.items() if name not in model.input_batch_axes]
        self.merge_key = model, tuple(plan.outputs), plan.last_position, tuple(sizes), frozenset(shared)

    def get_merge_limit(self, pending_rows: int, max_rows: int) -> int:
        """Give each replica and stage an equal share of the rows, so that none is idle, within the memory limit."""
        row_count = min(max_rows, math.ceil(pending_rows / (len(self.placements) * self.model.overlapping_stages)))
        if (limit := self.model.memory_limit) is None:
            return row_count
        return limit.find_max_rows(self.request.io_plan.sizes, row_count, self.placements[0].batch_shard_count)

    def merge(self, others: Sequence[Job]) -> Job:
        return MergedJob([job for job in (self, *others) if isinstance(job, InferenceJob)])

    def build_commands(
        self, placement: RankGroup, context: JobContext, is_only_job: bool, rank_fields: Sequence[Any] = ()
    ) -> Commands:
        """`rank_fields` optionally has further fields of `RunStep` for each rank."""
        assert isinstance(placement, Placement)
        if placement.io is not self._placement.io:
            self.request = placement.io.split(self._feeds, *self._split_arguments)
        self._placement, model, plan = placement, self.model, self.request.io_plan
        fields: dict[str, Any] = {"is_traced": self.is_traced}
        if not model.fits_memory(self.request, placement):
            fields["row_parts"], fields["row_count"] = plan_row_parts(model, self.request, placement)
        # Other requests fill the pipeline, so micro-batches could only save memory.
        if not is_only_job and model.overlapping_stages > 1 and model.manifest.concurrency.most_rows is None:
            fields["has_concurrent_steps"] = True
        self._buffer = context.acquire_buffer(plan.shared_bytes) if plan.shared_bytes and is_only_job else None
        commands: Commands = {}
        for index, rank in enumerate(placement.ranks):
            if self._buffer is not None:
                fields["buffer_index"], fields["regions"] = self._buffer.index, plan.regions[index]
            if rank_fields:
                fields |= rank_fields[index]
            step = RunStep(model.fingerprint, plan.rank_outputs[index], plan.sliced_outputs[index], **fields)
            commands[rank] = step, self.request.feeds[index]
        return commands

    def read_responses(self, responses: Responses) -> Any:
        memory = None if self._buffer is None else self._buffer.map(self.request.io_plan.shared_bytes)
        return self._placement.io.join(self.request, [responses[rank][1] for rank in self._placement.ranks], memory)


class SplitJob(Job):
    """A request that fits the memory limit only in parts. It returns to the queue until its last part has run."""

    def __init__(self, job: InferenceJob) -> None:
        model = job.model
        self._job, self._splitter = job, RowSplitter(model, job.request)
        self.placements = model.replicas if model.batch_shard_count == 1 else [model.full_placement]

    def copy_feeds(self) -> None:
        self._job.copy_feeds()
        self._splitter = RowSplitter(self._job.model, self._job.request)

    def build_commands(self, placement: RankGroup, context: JobContext, is_only_job: bool) -> Commands:
        plan = self._job.request.io_plan
        self._part = InferenceJob(self._job.model, self._splitter.slice_feeds(), plan.outputs, plan.last_position)
        return self._part.build_commands(placement, context, is_only_job)

    def read_responses(self, responses: Responses) -> None:
        self._splitter.add_outputs(self._part.read_responses(responses))

    def complete(self, result: Any = None, error: BaseException | None = None) -> None:
        if error is not None:
            super().complete(error=error)
        elif self._splitter.is_done:
            super().complete(self._splitter.get_outputs())
        else:
            self.attempt_count = 0  # it has made progress


def split_to_fit(job: InferenceJob) -> InferenceJob | SplitJob:
    """Return `job`, or a job that runs it in parts. Raise MemoryLimitError if neither fits the memory limit."""
    return SplitJob(job) if needs_parts(job.model, job.request) else job


class MergedJob(Job):
    """Several requests in one batch. Its result has the outputs of each request."""

    def __init__(self, jobs: Sequence[InferenceJob]) -> None:
        self._jobs, self.row_count = jobs, sum(job.row_count for job in jobs)

    @property
    def members(self) -> Sequence[Job]:
        return self._jobs

    @property
    def is_cancelled(self) -> bool:
        return all(job.is_cancelled for job in self._jobs)

    def build_commands(self, placement: RankGroup, context: JobContext, is_only_job: bool) -> Commands:
        model, first = self._jobs[0].model, self._jobs[0].request
        feeds = dict(first.values)
        for name, axis in model.input_batch_axes.items():
            feeds[name] = np.concatenate([job.request.values[name] for job in self._jobs], axis)
        self._batch = InferenceJob(model, feeds, first.outputs, first.io_plan.last_position)
        return self._batch.build_commands(placement, context, is_only_job)

    def read_responses(self, responses: Responses) -> list[list[Value]]:
        batch, offsets = self._batch, np.cumsum([job.row_count for job in self._jobs])[:-1]
        parts_by_output = []
        for name, output in zip(batch.request.outputs, batch.read_responses(responses)):
            axis = batch.model.output_batch_axes.get(name)
            parts_by_output.append([output] * len(self._jobs) if axis is None else np.split(output, offsets, axis))
        return [[part.copy() for part in parts] for parts in zip(*parts_by_output)]

    def complete(self, result: Any = None, error: BaseException | None = None) -> None:
        """After an error each request runs again unmerged, so that only the one that caused it fails."""
        for index, job in enumerate(self._jobs):
            if error is None:
                job.complete(result[index])
            else:
                job.merge_key = None
