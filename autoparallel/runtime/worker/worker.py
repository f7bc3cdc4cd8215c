"""Executes the client's commands on one rank."""

import copy
import logging
import mmap
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from autoparallel.errors import AutoParallelError, InputError
from autoparallel.formats.batching import Batching
from autoparallel.formats.directory_snapshot import compute_fingerprint, guard_files
from autoparallel.formats.manifest import Manifest, resolve_data_directory
from autoparallel.formats.values import Value
from autoparallel.onnx_graph.rank_programs import read_programs
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.launch.temporary_directory import create_tracked_directory
from autoparallel.runtime.protocol import messages
from autoparallel.runtime.protocol.channel import Channel
from autoparallel.runtime.protocol.messages import Command, Event, Response, RunStep, Values
from autoparallel.runtime.settings import Settings
from autoparallel.runtime.worker import host_resources
from autoparallel.runtime.worker.decoding.runner import DecoderRunner
from autoparallel.runtime.worker.executor_selection import choose_executor
from autoparallel.runtime.worker.io_binding import to_host
from autoparallel.runtime.worker.mapped_weights import MappedWeights
from autoparallel.runtime.worker.micro_batches import run_in_parts
from autoparallel.runtime.worker.model_runner import ModelRunner, ProgramLoader
from autoparallel.runtime.worker.native.library import OpLibrary
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory
from autoparallel.runtime.worker.providers import find_first_provider
from autoparallel.runtime.worker.tensor_store import TensorStore
from autoparallel.runtime.worker.training import TrainingRunner, configure_for_training

_LOGGER = logging.getLogger(__name__)
_DONE = Response()


class Worker:
    """All ranks of `world` construct theirs together.

    `channel` is the connection that delivers the commands, if there is one. A worker that `owns_process` configures
    ONNX Runtime for the whole process.
    """

    def __init__(
        self, world: ProcessGroup, settings: Settings, channel: Channel | None = None, owns_process: bool = True
    ) -> None:
        self.world, self._settings, self._channel = world, settings, channel
        cpus = host_resources.allocate_cpus(world, settings.threads, settings.pin)
        self._thread_count, self.has_dedicated_cores = cpus.threads, bool(cpus.cores)
        factory = OrtSessionFactory(
            custom_ops=tuple(settings.custom_ops),
            session_attributes=settings.session_attributes,
            config_entries=settings.config_entries,
        )
        factory = factory.configure_process(cpus.threads) if owns_process else factory
        provider, self._provider_warnings = find_first_provider(settings.providers, cpus.local_rank)
        self._session_factory = factory.select_provider(provider)
        self._idle_memory = host_resources.measure_memory()
        self._models: dict[str, tuple[ModelRunner, MappedWeights, Manifest]] = {}  # by manifest fingerprint
        self._decoders: dict[int, tuple[DecoderRunner, MappedWeights]] = {}
        self._training: TrainingRunner
        self._library: OpLibrary | None = None
        self._buffers: dict[int, mmap.mmap] = {}
        self._timelines: list[list[Event]] = []
        self.tensors = TensorStore(world)
        _LOGGER.info("Rank %d uses %d thread(s) and %s", world.rank, cpus.threads, ", ".join(provider.chain))

    def handle_command(self, command: Command, values: Values) -> tuple[Response, Values]:
        """Execute `command`, and return the response with its values. Raise AutoParallelError if it is unknown."""
        groups = self.tensors.groups
        for key in command.freed_keys:
            groups.pop(key, None)
        match command:
            case RunStep():
                return self._run_step(command, values)
            case messages.RunDecoder(key):
                decoder, weights = self._decoders[key]
                weights.check_unchanged()
                return decoder.run_step(command), {}
            case messages.CreateDecoder(key):
                runner, weights, manifest = self._models[command.fingerprint]
                self._decoders[key] = DecoderRunner(runner, manifest, self.world, command, values), weights
            case messages.LoadModel():
                return self._load_model(command), {}
            case messages.MapBuffer(index) if self._channel is not None:
                self._buffers[index] = self._channel.map_file()
            case messages.StoreTensors(key):
                groups[key] = copy.deepcopy(dict(values))
            case messages.RestoreTensors():
                self.tensors.restore(values)
            case messages.ReshardTensors(key, ops):
                self.tensors.reshard(key, ops)
            case messages.ReadTensors(keys, names):
                return _DONE, {name: to_host(value) for name, value in self.tensors.get_tensors(keys, names).items()}
            case messages.AllocateWeights(key, tensors):
                groups[key] = {name: np.zeros(shape, dtype) for name, (shape, dtype) in tensors.items()}
            case messages.WriteWeights(key, start):  # they were just allocated, so they are in host memory
                for name, chunk in values.items():
                    groups[key][name].reshape(-1)[start : start + chunk.size] = chunk
            case messages.ReadWeights(key, name, start, stop):
                return _DONE, {name: to_host(groups[key][name]).reshape(-1)[start:stop]}
            case messages.ComputeGradients(key, gradients_key, step_index):
                groups[gradients_key], scalars = self._training.compute_gradients(groups[key], values, step_index)
                return _DONE, {name: np.array(scalar) for name, scalar in scalars.items()}
            case messages.EvaluateLoss(key):
                return _DONE, self._training.evaluate(groups[key], values)
            case messages.UpdateWeights(key, gradients_key):
                self._training.update(groups[key], {**groups.pop(gradients_key), **values})
            case messages.GetStatus():
                executor = "segments" if self._library is None else "native"
                memory, tensor_count = host_resources.measure_memory(), self.tensors.device_tensor_count
                return messages.WorkerStatus(memory, self._idle_memory, self._thread_count, executor, tensor_count), {}
            case messages.CollectTimelines():
                timelines, self._timelines = self._timelines, []
                return messages.Timelines(timelines), {}
            case messages.Ping():
                pass
            case _:
                raise AutoParallelError(f"the worker does not support the command {command}")
        return _DONE, {}

    @property
    def is_waiting_in_op(self) -> bool:
        return self._library is not None and bool(self._library.status.is_waiting)

    def count_pending_messages(self) -> tuple[int, int]:
        """Return the number of sends minus receives so far, and the number of open collectives."""
        communicator = self.world.communicator
        if self._library is None:
            return communicator.unmatched, communicator.open_tasks
        status = self._library.status
        return communicator.unmatched + status.unmatched, communicator.open_tasks + status.open_tasks

    def _load_model(self, command: messages.LoadModel) -> Response:
        world, directory, start_time = self.world, Path(command.directory), time.monotonic()
        manifest = Manifest.read(directory, require_files=False, allow_training=True)
        if compute_fingerprint(manifest) != command.fingerprint:
            raise InputError(
                f"{directory} holds another partition than the one that the client opened.\n"
                "Start again, with the same output directory on every host."
            )
        factory = replace(self._session_factory, data_directory=resolve_data_directory(directory))
        with ExitStack() as stack:
            scratch = Path(command.scratch_directory or stack.enter_context(create_tracked_directory()).path)
            if not self._settings.files_checked:
                stack.enter_context(guard_files(directory, manifest, world.rank))
            main, startup = read_programs(directory, world.rank)
            native, warning = choose_executor(world, self._settings, manifest.mesh, main, factory.provider)
            self._library = self._library if native is None else native.library
            if manifest.training:
                loader = ProgramLoader(main, startup, world, configure_for_training(factory), scratch, native)
                self._training = TrainingRunner(loader, manifest, world.rank)
            else:
                runner = ModelRunner(main, startup, world, factory, scratch, native)
                self._models[command.fingerprint] = runner, MappedWeights(directory, manifest, world.rank), manifest
        del main, startup
        host_resources.trim_heap()
        seconds, executor = time.monotonic() - start_time, "segments" if native is None else "native"
        _LOGGER.info("Rank %d loaded %s in %.2f s, with the %s executor", world.rank, directory, seconds, executor)
        providers = {name: dict(factory.provider.options) for name in factory.provider.chain}
        return messages.ModelLoaded([*self._provider_warnings, *filter(None, [warning])], providers)

    def _run_step(self, step: RunStep, feeds: Values) -> tuple[Response, Values]:
        runner, weights, _ = self._models[step.fingerprint]
        weights.check_unchanged()
        if step.state_keys:
            feeds = {**self.tensors.get_tensors(step.state_keys, step.state_names), **feeds}
        timeline: list[Event] | None = None
        if step.is_traced:
            self._timelines.append(timeline := [])
        state_outputs = None if step.next_state_key is None else [*step.ties.values(), *step.measured_outputs]
        if step.row_parts is None:
            results = runner.run(feeds, step.fetches, state_outputs, timeline, step.has_concurrent_steps)
        else:  # rows are split and concatenated in host memory, including those of a state
            batching = Batching.from_json(step.row_parts)
            run_part = partial(runner.run, fetches=list(dict.fromkeys([*step.fetches, *(state_outputs or ())])))
            host_feeds = {name: to_host(value) for name, value in feeds.items()}
            results = run_in_parts(batching, run_part, host_feeds, step.row_count, batching.fixed_count or 1)
        response = _DONE if step.next_state_key is None else self._store_state(step.next_state_key, step, results)
        fetched = {name: results[name] for name in step.fetches}
        for name in step.last_position:
            fetched[name] = fetched[name][..., -1:, :]
        if step.buffer_index is not None:
            for name, region in step.regions.items():
                if region.try_write(self._buffers[step.buffer_index], fetched[name]):
                    del fetched[name]
        return response, fetched

    def _store_state(self, key: int, step: RunStep, results: Values) -> Response:
        self.tensors.groups[key] = {name: self._copy_if_borrowed(results[output]) for name, output in step.ties.items()}
        tensors = [results[name] for name in step.measured_outputs]  # arrays, or OrtValues on a device
        shapes = [tensor.shape if isinstance(tensor, np.ndarray) else tuple(tensor.shape()) for tensor in tensors]
        distinct_shapes = list(dict.fromkeys(shapes))
        return messages.StateShapes(distinct_shapes, list(map(distinct_shapes.index, shapes)))

    def _copy_if_borrowed(self, value: Value) -> Value:
        """Copy `value` if the next command may overwrite it, as it does an input that the model passes through."""
        if isinstance(value, np.ndarray):
            return value.copy() if self._channel is not None and self._channel.is_borrowed(value) else value
        return copy.deepcopy(value) if isinstance(value, list | dict) else value
