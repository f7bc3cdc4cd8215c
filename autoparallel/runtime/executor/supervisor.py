"""Starts the workers, restarts them after a failure, and tracks the models and tensors that they hold."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from autoparallel.errors import InputError
from autoparallel.formats.directory_snapshot import compute_fingerprint, guard_files
from autoparallel.formats.manifest import Manifest
from autoparallel.runtime.executor.connections import FinalState, WorkerConnections
from autoparallel.runtime.executor.jobs import Commands, TensorHandle
from autoparallel.runtime.launch.temporary_directory import create_tracked_directory
from autoparallel.runtime.protocol.messages import LoadModel, ModelLoaded, RestoreTensors
from autoparallel.runtime.protocol.shared_buffers import SharedBuffer
from autoparallel.runtime.settings import Settings

_LOGGER = logging.getLogger(__name__)


class WorkerSupervisor:
    """Only one thread at a time may use it. `connect` starts a new set of workers."""

    def __init__(
        self, directory: Path, manifest: Manifest, settings: Settings, connect: Callable[[], WorkerConnections]
    ) -> None:
        self.world_size, self.settings, self._connect = manifest.mesh.size, settings, connect
        self.models = {compute_fingerprint(manifest): (directory, manifest)}  # loaded at each start
        self.restart_count = 0
        self._next_key = self._live_key_count = 0
        self._released: deque[tuple[int, Sequence[int]]] = deque()
        self._freed_keys: dict[int, list[int]] = {}  # by rank: those that its next command carries
        self._first_valid_keys = [0] * self.world_size
        self._final_states: dict[int, FinalState] = {}  # of the previous workers
        self.load_result = self._start()

    def restart(self) -> None:
        self._check_manifests(check_files=False)  # `_start` checks the files
        _LOGGER.info("Restarting the workers")
        self._start()
        self.restart_count += 1

    def can_restart(self) -> bool:
        """Return False if an output directory has changed or is missing, so that only the running workers have it."""
        try:
            self._check_manifests(check_files=self.settings.files_checked)
        except InputError:
            return False
        return True

    def stop(self) -> None:
        self._final_states = {}
        self.connections.stop()

    def collect_final_states(self, even_without_tensors: bool = False) -> Mapping[int, FinalState]:
        """Save the workers' stored tensors for the next start. Call it before they are killed."""
        self._process_releases()
        if self._live_key_count or even_without_tensors:
            self._final_states = self.connections.request_shutdown()
        return self._final_states

    def create_handle(self, ranks: Sequence[int]) -> TensorHandle:
        self._next_key += 1
        self._live_key_count += 1
        return TensorHandle(self._next_key - 1, ranks, self._first_valid_keys, self._released)

    def acquire_buffer(self, size: int) -> SharedBuffer | None:
        # All workers must be alive to map a new buffer. An idle worker's socket is readable only once it has closed.
        pool = self.connections.buffers
        return None if pool is None or self.connections.poll(deadline=0)[0] else pool.acquire(size)

    def send(self, commands: Commands) -> None:
        """Send `commands`, each with the keys that its rank can now free."""
        self._process_releases()
        for rank in self._freed_keys.keys() & commands.keys() if self._freed_keys else ():
            command, values = commands[rank]
            commands[rank] = replace(command, freed_keys=self._freed_keys.pop(rank)), values
        self.connections.send(commands)

    @contextmanager
    def prepare_load(self, directory: Path, manifest: Manifest) -> Iterator[Commands]:
        """Yield the commands that load a model. Remote workers check their files and create a scratch directory."""
        with ExitStack() as stack:
            scratch_directory = None
            if self.settings.files_checked:
                stack.enter_context(guard_files(directory, manifest))
                scratch_directory = str(stack.enter_context(create_tracked_directory()).path)
            command = LoadModel(str(directory), compute_fingerprint(manifest), scratch_directory)
            yield dict.fromkeys(range(self.world_size), (command, {}))

    def _check_manifests(self, check_files: bool) -> None:
        for expected, (directory, _) in list(self.models.items()):
            # The client splits feeds and joins outputs by the original manifest, so no other may be loaded.
            manifest = Manifest.read(directory, require_files=check_files, allow_training=True)
            if compute_fingerprint(manifest) != expected:
                raise InputError(
                    f"The ranks cannot restart: {directory} has changed since the session was opened.\n"
                    "Open a new session."
                )

    def _process_releases(self) -> None:
        while self._released:
            key, ranks = self._released.popleft()
            self._live_key_count -= 1
            for rank in ranks:
                self._freed_keys.setdefault(rank, []).append(key)

    def _start(self) -> ModelLoaded:
        """Return rank 0's response to loading the first model."""
        models, timeout, start_time = list(self.models.values()), self.settings.load_timeout, time.monotonic()
        with ExitStack() as on_failure:
            with ExitStack() as file_checks:
                loads = [file_checks.enter_context(self.prepare_load(*model)) for model in models]
                connections = self._connect()
                on_failure.callback(connections.stop)
                responses = [connections.execute(commands, timeout)[0][0] for commands in loads]
            saved = {rank: state.tensors for rank, state in self._final_states.items() if state.tensors is not None}
            connections.execute({rank: (RestoreTensors(), tensors) for rank, tensors in saved.items()}, timeout)
            for rank in set(range(self.world_size)) - saved.keys():
                self._first_valid_keys[rank] = self._next_key
            self.connections, self._final_states = connections, {}
            self.startup_seconds = time.monotonic() - start_time
            on_failure.pop_all()
        _LOGGER.info("Started %d worker(s) in %.2f s", self.world_size, self.startup_seconds)
        assert isinstance(responses[0], ModelLoaded)
        return responses[0]
