"""Runs a rank's main program as one ONNX Runtime session."""

import atexit
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
from onnx import GraphProto, ModelProto

from autoparallel.errors import AutoParallelError
from autoparallel.formats.values import Array, Value
from autoparallel.native.lowering import HOST_DOMAIN, LAST_TOKEN, build_join_program, lower_main
from autoparallel.native.support import NcclPolicy
from autoparallel.onnx_graph.traversal import walk_nodes
from autoparallel.runtime.collectives.group import ProcessGroup
from autoparallel.runtime.protocol.messages import Event, Values
from autoparallel.runtime.worker.io_binding import BoundBuffers, get_gpu_outputs, run_into_buffers, run_with_binding
from autoparallel.runtime.worker.io_cast import IOCastAdapter
from autoparallel.runtime.worker.native.library import OpLibrary
from autoparallel.runtime.worker.ort_sessions import OrtSessionFactory

PROFILE_VARIABLE = "AUTOPARALLEL_PROFILE"  # a directory for each rank's ONNX Runtime profile


class NativeProgram:
    """A main program on the native executor. All ranks must construct theirs together."""

    def __init__(
        self,
        main: ModelProto,
        startup: ModelProto,
        world: ProcessGroup,
        factory: OrtSessionFactory,
        library: OpLibrary,
        nccl: NcclPolicy | None,
    ) -> None:
        factory = replace(factory, custom_ops=(*factory.custom_ops, str(library.path)))
        host_factory = OrtSessionFactory(custom_ops=(str(library.path),), owns_process=factory.owns_process)
        host_factory.create_session(build_join_program(startup, world.rank, world.size)).run(None, {})

        model = lower_main(main, nccl)
        _drop_repeated_outputs(model.graph)
        self._adapter = IOCastAdapter.adapt_graph(model.graph)
        self._session = _create_session(model, factory, world.rank)
        self._library = library
        nodes = walk_nodes(model.graph)
        self._ordering_nodes = {node.name for node in nodes if (node.domain, node.op_type) == (HOST_DOMAIN, "Order")}
        self._needs_flush = nccl is not None or any(node.op_type == "Send" for node in walk_nodes(main.graph))
        self._options = ort.RunOptions()
        self._gpu_outputs = get_gpu_outputs(self._session) if factory.provider.may_use_gpu else {}
        self.keeps_on_device = bool(self._gpu_outputs)
        self.can_bind = factory.provider.is_cpu and self._adapter.is_identity

    def run(
        self, feeds: Values, fetches: Sequence[str], resident: Collection[str], timeline: list[Event] | None
    ) -> dict[str, Value]:
        if timeline is None:
            return self._run(feeds, fetches, resident)
        with self._library.trace_ops() as spans:
            start = time.time_ns()
            results = self._run(feeds, fetches, resident)
            end = time.time_ns()
        timeline += _insert_compute_events([span for span in spans if span[0] not in self._ordering_nodes], start, end)
        return results

    def run_in_place(self, feeds: Values, outputs: Sequence[str], aliases: Mapping[str, str]) -> dict[str, Value]:
        """Overwrite the aliased feeds on the CPU. On a GPU, the results are new tensors."""
        targets = {name: feeds[aliases[name]] for name in outputs if name in aliases}
        if self._gpu_outputs or not targets:
            return self._run(feeds, (), outputs)
        adapter = self._adapter
        names = [adapter.outputs[name] for name in outputs]
        buffers = {adapter.outputs[name]: array for name, array in targets.items() if array.size}
        values = run_into_buffers(self._session, adapter.build_feed(feeds), names, buffers)
        return dict(zip(outputs, map(adapter.restore_output, outputs, values)))

    def bind_buffers(self, buffers: Mapping[tuple[str, str], Array]) -> BoundBuffers:
        """Return a binding that updates `buffers` in place. It requires `can_bind`."""
        return BoundBuffers(self._session, buffers)

    def run_bound(self, binding: BoundBuffers, feeds: Values, fetches: Sequence[str]) -> dict[str, Value]:
        feed = {name: value for name, value in feeds.items() if name in self._adapter.inputs}
        return dict(zip(fetches, binding.run(feed, fetches)))

    def flush(self) -> None:
        if self._needs_flush:
            self._library.flush()

    def _run(self, feeds: Values, fetches: Sequence[str], resident: Collection[str]) -> dict[str, Value]:
        adapter = self._adapter
        try:
            feed = adapter.build_feed(feeds)
        except KeyError as error:
            raise AutoParallelError(f"the program's input {error} has no feed") from None
        requested_outputs = list(dict.fromkeys([*fetches, *resident])) or [LAST_TOKEN]
        outputs = list(map(adapter.outputs.__getitem__, requested_outputs))
        device_outputs = self._get_output_devices(set(resident).difference(fetches)) if self._gpu_outputs else {}
        if device_outputs or adapter.bound_outputs:
            values = run_with_binding(self._session, feed, outputs, device_outputs)
        else:  # skip the Python wrapper's validation of a feed that is known to be valid
            values = self._session._sess.run(outputs, feed, self._options)
        results = map(adapter.restore_output, requested_outputs, values) if adapter.cast_outputs else values
        return dict(zip(requested_outputs, results))

    def _get_output_devices(self, names: Collection[str]) -> dict[str, ort.OrtDevice]:
        outputs = (self._adapter.outputs[name] for name in names if name not in self._adapter.cast_outputs)
        return {output: self._gpu_outputs[output] for output in outputs if output in self._gpu_outputs}


def _create_session(model: ModelProto, factory: OrtSessionFactory, rank: int) -> ort.InferenceSession:
    options = factory.build_options()
    if profile_directory := os.environ.get(PROFILE_VARIABLE):
        Path(profile_directory).mkdir(parents=True, exist_ok=True)
        options.enable_profiling, options.profile_file_prefix = True, os.path.join(profile_directory, f"rank{rank}")
    session = factory.create_session(model, options)
    if profile_directory:
        atexit.register(session.end_profiling)
    return session


def _drop_repeated_outputs(graph: GraphProto) -> None:
    distinct = list({value.name: value for value in graph.output}.values())
    del graph.output[:]
    graph.output.extend(distinct)


def _insert_compute_events(spans: Sequence[tuple[str, int, int]], start: int, end: int) -> list[Event]:
    events: list[Event] = []
    for name, span_start, span_end in spans:
        events += [("compute", f"up to {name}", start, span_start), ("communication", name, span_start, span_end)]
        start = span_end
    return [*events, ("compute", "up to the end", start, end)]
