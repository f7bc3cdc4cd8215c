"""The tied inputs that the workers store, and the jobs that create and read them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoparallel.errors import AutoParallelError
from autoparallel.formats.model_io import Shapes
from autoparallel.formats.values import Value
from autoparallel.runtime.executor.jobs import Commands, ControlJob, JobContext, RankGroup, Responses, TensorHandle
from autoparallel.runtime.protocol.messages import ReadTensors, StateShapes, StoreTensors
from autoparallel.runtime.session.inference_jobs import InferenceJob
from autoparallel.runtime.session.model import Model, Placement


@dataclass(frozen=True)
class RemoteState:
    """Tensors on the workers of one placement. It is immutable, so several states can share it."""

    placement: Placement
    handles: Mapping[str, TensorHandle]  # by input name
    shapes: Shapes  # global

    def select_tensors(self, names: Collection[str]) -> RemoteState:
        handles, shapes = {name: self.handles[name] for name in names}, {name: self.shapes[name] for name in names}
        return RemoteState(self.placement, handles, shapes)

    def merge(self, other: RemoteState) -> RemoteState:
        """Return the tensors of both, on the placement of `other`, whose tensors take precedence."""
        return RemoteState(other.placement, {**self.handles, **other.handles}, {**self.shapes, **other.shapes})

    def group_by_key(self, names: Iterable[str]) -> tuple[list[int], list[list[str]]]:
        """Return the storage keys of `names`, and the names under each. Raise if a restart has lost any."""
        groups: dict[TensorHandle, list[str]] = defaultdict(list)
        for name in names:
            groups[self.handles[name]].append(name)
        if not all(handle.is_valid for handle in groups):
            raise AutoParallelError("The ranks that held this state have exited.\nFeed the tied inputs again.")
        return [handle.key for handle in groups], list(groups.values())


class StatefulJob(InferenceJob):
    """A step on `state`. Its result is the outputs and the next state. `ties` maps inputs to outputs."""

    def __init__(
        self,
        model: Model,
        ties: Mapping[str, str],
        state: RemoteState,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        untied_outputs: Sequence[str],
        last_position: Collection[str],
    ) -> None:
        super().__init__(model, feeds, outputs, last_position, state.shapes, untied_outputs)
        self._ties, self._state, self.idle_placement = ties, state, None
        if state.handles:
            self.placements = [state.placement]
        elif model.batch_shard_count > 1 and self.row_count != 1:
            self.placements = [model.full_placement]
        else:
            self.placements = [next(model.replica_cycle)]
        self._local_ties = self.placements[0].io.get_tie_options(ties)

    def build_commands(
        self, placement: RankGroup, context: JobContext, is_only_job: bool, rank_fields: Sequence[Any] = ()
    ) -> Commands:
        self._handle = context.create_handle(placement.ranks)
        keys, names = self._state.group_by_key(self._state.handles)
        fields = {"state_keys": keys, "state_names": names, "next_state_key": self._handle.key}
        rank_fields = [fields | {"ties": ties, "measured_outputs": measured} for ties, measured in self._local_ties]
        return super().build_commands(placement, context, is_only_job, rank_fields)

    def read_responses(self, responses: Responses) -> Any:
        placement, local_shapes = self.placements[0], []
        for rank, (_, measured) in zip(placement.ranks, self._local_ties):
            response = responses[rank][0]
            assert isinstance(response, StateShapes)
            local_shapes.append({name: response.shapes[i] for name, i in zip(measured, response.shape_indices)})
        shapes = placement.io.compute_global_shapes(self._ties, local_shapes)
        next_state = RemoteState(placement, dict.fromkeys(self._ties, self._handle), shapes)
        return super().read_responses(responses), next_state

    def build_store_feeds_job(self, names: Collection[str]) -> ControlJob:
        """Return a job that stores the feeds `names` on the workers."""
        placement, shapes = self.placements[0], {name: self.request.values[name].shape for name in names}
        shards = [{name: feeds[name] for name in names if name in feeds} for feeds in self.request.feeds]

        def build_commands(key: int) -> Commands:
            return {rank: (StoreTensors(key), values) for rank, values in zip(placement.ranks, shards)}

        return build_store_job(placement.ranks, build_commands, placement, shapes)


def build_store_job(
    ranks: Iterable[int], build_commands: Callable[[int], Commands], placement: Placement, shapes: Shapes
) -> ControlJob:
    """Return a job for `ranks` whose result is a new state on `placement`. `build_commands` takes the state's key."""
    handle: TensorHandle

    def build(context: JobContext) -> Commands:
        nonlocal handle
        handle = context.create_handle(placement.ranks)
        return build_commands(handle.key)

    return ControlJob(ranks, build, lambda _: RemoteState(placement, dict.fromkeys(shapes, handle), shapes))


def build_read_job(state: RemoteState, names: Sequence[str]) -> ControlJob:
    """Return a job whose result is the global tensors `names` of `state`."""
    ranks, io = state.placement.ranks, state.placement.io

    def build_commands(context: JobContext) -> Commands:
        names_by_rank = zip(ranks, io.assign_senders(names))
        return {rank: (ReadTensors(*state.group_by_key(local_names)), {}) for rank, local_names in names_by_rank}

    def read_responses(responses: Responses) -> dict[str, Value]:
        return io.assemble_inputs(names, state.shapes, [responses[rank][1] for rank in ranks])

    return ControlJob(ranks, build_commands, read_responses)
