"""An implementation of `Executor`'s interface whose workers are threads. It starts much faster than processes."""

import copy
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest import mock

from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.runtime import ProcessGroup, messages
from autoparallel.runtime.worker.worker import Worker

_TIMEOUT_SECONDS = 60


class ThreadExecutor:
    """Runs one job at a time with the segments executor. It never frees tensors, and never restarts."""

    def __init__(self, directory, manifest, settings, **_):
        ranks = range(manifest.mesh.size)
        self._settings = replace(settings, executor="segments", pin=False, files_checked=True)
        self._workers, self._keys = {}, count()
        self._commands, self._responses = [queue.SimpleQueue() for _ in ranks], queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(1)
        self._threads = self._pool.submit(ProcessGroup.on_threads, len(ranks), self._serve)
        with tempfile.TemporaryDirectory() as scratch_directory:
            command = messages.LoadModel(str(directory), compute_fingerprint(manifest), scratch_directory)
            self.load_result = self._execute(dict.fromkeys(ranks, (command, {})))[0][0]

    @property
    def tensor_stores(self):
        return [self._workers[rank].tensors.groups for rank in sorted(self._workers)]

    def create_handle(self, ranks):
        return SimpleNamespace(key=next(self._keys), is_valid=True)

    def run(self, job):
        return job.read_responses(self._execute(job.build_commands(job.placements[0], self, True)))

    def close(self):
        for commands in self._commands:
            commands.put(None)
        self._pool.shutdown(wait=False)

    def _execute(self, commands):
        responses = []
        for rank, command in commands.items():
            self._commands[rank].put(command)
        for _ in commands:
            responses.append(self._responses.get(timeout=_TIMEOUT_SECONDS))
            if responses[-1] is None:
                self.close()
                self._threads.result()  # raises the worker's error
        return dict(responses)

    def _serve(self, world):
        try:
            self._workers[world.rank] = worker = Worker(world, self._settings, owns_process=False)
            for command, values in iter(self._commands[world.rank].get, None):
                self._responses.put((world.rank, worker.handle_command(command, copy.deepcopy(values))))
        except BaseException:
            self._responses.put(None)
            raise


def patch_executor():
    return mock.patch("autoparallel.training.trainer.Executor", ThreadExecutor)
