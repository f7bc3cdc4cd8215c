"""Loads and runs one rank's programs, on the native or the segment executor."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from onnx import ModelProto

from autoparallel.formats.batching import METADATA_KEY, Batching
from autoparallel.formats.values import Array, Value
from autoparallel.native.support import NcclPolicy
from autoparallel.onnx_graph.float16_upcast import upcast_float16
from autoparallel.onnx_graph.rank_programs import bind_startup_results
from autoparallel.onnx_graph.traversal import get_metadata, walk_nodes
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import Event, Values
from autoparallel.runtime.worker.assumptions import find_assumption_checks, translate_check_failures
from autoparallel.runtime.worker.io_binding import BoundBuffers
from autoparallel.runtime.worker.micro_batches import run_in_micro_batches
from autoparallel.runtime.worker.native.library import OpLibrary
from autoparallel.runtime.worker.native.program import NativeProgram
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.segments.communication import GroupRegistry
from autoparallel.runtime.worker.segments.program import SegmentedProgram


class LoadedProgram(Protocol):
    keeps_on_device: bool

    def run(
        self, feeds: Values, fetches: Sequence[str], resident: Collection[str], timeline: list[Event] | None
    ) -> dict[str, Value]:
        """Return at least `fetches` and `resident`. Those that are not in `fetches` may stay on the device."""

    def run_in_place(self, feeds: Values, outputs: Sequence[str], aliases: Mapping[str, str]) -> dict[str, Value]:
        """Return `outputs`, which may stay on the device. `aliases` maps an output to a feed that it may overwrite."""

    def flush(self) -> None:
        """Wait until all sends have completed."""


@dataclass(frozen=True)
class NativeConfig:
    """What the native executor needs: the op library, and the NCCL policy if the backend is nccl."""

    library: OpLibrary
    nccl: NcclPolicy | None


class ProgramLoader:
    """Runs a rank's startup program, and then loads its main program, whole or in sections. All ranks do so together.

    With a `temp_directory`, which may be deleted after loading, segments share one copy of their common weights.
    """

    def __init__(
        self,
        main: ModelProto,
        startup: ModelProto,
        world: ProcessGroup,
        factory: OrtSessionFactory,
        temp_directory: Path | None = None,
        native: NativeConfig | None = None,
    ) -> None:
        self._startup, self._world, self._temp_directory, self._native = startup, world, temp_directory, native
        self._groups = GroupRegistry(world, {})
        upcasts_float16 = _agree_on_float16_upcast(world, factory)
        startup_program = SegmentedProgram(startup, self._groups, factory.select_cpu(), None)
        startup_results = startup_program.run({}, (), (), None)
        startup_program.flush()
        self.main = bind_startup_results(main, startup_results)
        if upcasts_float16:
            upcast_float16(self.main.graph)
        # With halos, tensors have many shapes, and buffers that are kept for reuse nearly double the peak memory.
        self._factory = replace(factory, reuses_buffers=False) if _has_halo_exchange(self.main) else factory
        self.assumption_checks = find_assumption_checks(self.main.graph)
        inputs = (value.name for value in self.main.graph.input)
        self.startup_feeds = {name: startup_results[name] for name in inputs if name in startup_results}
        """The startup program's results that are not tensors, and so must be fed to each run."""

    def detach(self) -> ProgramLoader:
        """Return a loader for use after startup. It retains neither `main` nor the temporary directory."""
        loader = copy.copy(self)
        loader.main, loader._temp_directory = ModelProto(), None
        return loader

    def load(self, model: ModelProto) -> LoadedProgram:
        with translate_check_failures(self.assumption_checks):
            if (native := self._native) is None:
                return SegmentedProgram(model, self._groups, self._factory, self._temp_directory)
            return NativeProgram(model, self._startup, self._world, self._factory, native.library, native.nccl)


class ModelRunner:
    """One rank's program, loaded for inference. The arguments are those of `ProgramLoader`."""

    def __init__(
        self,
        main: ModelProto,
        startup: ModelProto,
        world: ProcessGroup,
        factory: OrtSessionFactory,
        temp_directory: Path | None = None,
        native: NativeConfig | None = None,
    ) -> None:
        loader = ProgramLoader(main, startup, world, factory, temp_directory, native)
        self.outputs = list(dict.fromkeys(value.name for value in loader.main.graph.output))
        self._startup_feeds, self._program = loader.startup_feeds, loader.load(loader.main)
        self._assumption_checks = loader.assumption_checks
        batching_json = get_metadata(main, METADATA_KEY)
        self._batching = Batching.from_json(batching_json) if batching_json else None
        self._has_fixed_count = bool(self._batching and self._batching.fixed_count)
        # Splitting into micro-batches would copy a device's state to the host. All stages must make the same choice.
        on_device = np.array(self._program.keeps_on_device)
        self._splits_stateful_steps = bool(self._batching) and not world.all_reduce(on_device, "max").wait()

    def run(
        self,
        feeds: Mapping[str, Value],
        fetches: Sequence[str],
        resident: Collection[str] | None = None,
        timeline: list[Event] | None = None,
        is_pipelined: bool = False,
    ) -> dict[str, Value]:
        """Run one step on this rank's shards. Feeds that are not inputs of the program are ignored.

        In a stateful step, `resident` lists this rank's outputs of the state, and may be empty. `is_pipelined`
        means that other steps fill the pipeline, so this one is split only if the user fixed the micro-batch count.
        """
        program = self._program
        if self._startup_feeds:
            feeds = {**feeds, **self._startup_feeds}
        can_split = resident is None or self._splits_stateful_steps
        should_split = can_split and (not is_pipelined or self._has_fixed_count)
        with translate_check_failures(self._assumption_checks):
            if self._batching is None or not should_split:
                results = program.run(feeds, fetches, resident or (), timeline)
            else:
                run_part = partial(program.run, fetches=fetches, resident=resident or (), timeline=timeline)
                results = run_in_micro_batches(self._batching, run_part, feeds)
        program.flush()
        return results

    @property
    def can_bind(self) -> bool:
        """Whether `bind_buffers` is available, which it is for the native executor on the CPU."""
        return isinstance(self._program, NativeProgram) and self._program.can_bind

    def bind_buffers(self, buffers: Mapping[tuple[str, str], Array]) -> BoundBuffers:
        """Return a binding for `run_unsplit`, in which each array is both the input and the output in its key."""
        assert isinstance(self._program, NativeProgram)
        return self._program.bind_buffers(buffers)

    def run_unsplit(
        self, feeds: Mapping[str, Value], fetches: Sequence[str], binding: BoundBuffers | None
    ) -> dict[str, Value]:
        """Run one step without micro-batches. `binding` supplies the inputs that `feeds` lacks."""
        program, feeds = self._program, {**feeds, **self._startup_feeds}
        with translate_check_failures(self._assumption_checks):
            if binding is not None and isinstance(program, NativeProgram):
                results = program.run_bound(binding, feeds, fetches)
            else:
                results = program.run(feeds, fetches, (), None)
        program.flush()
        return results


def _agree_on_float16_upcast(world: ProcessGroup, factory: OrtSessionFactory) -> bool:
    """Return True on all ranks if any runs on the CPU, so that each collective has one wire type for all its members.

    A CPU rank holds float16 values as float32, where they may exceed 65504, and its peers must not round them either.
    """
    return bool(world.all_reduce(np.array(factory.provider.is_cpu), "max").wait())


def _has_halo_exchange(main: ModelProto) -> bool:
    return {"Conv", "Recv"} <= {node.op_type for node in walk_nodes(main.graph)}
