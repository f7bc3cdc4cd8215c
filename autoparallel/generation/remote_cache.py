"""The client's handle of one cache on the workers of one replica."""

from collections.abc import Mapping

from autoparallel.errors import AutoParallelError
from autoparallel.formats.decoder import DecoderSpec
from autoparallel.formats.values import Array
from autoparallel.generation.scheduler import Batch
from autoparallel.runtime import ControlJob, Executor, JobContext, RankGroup, messages


class CacheLostError(AutoParallelError):
    """The workers have restarted since the cache was created."""


class RemoteCache:
    """`command` creates the cache on `replica`, where `constants` are the values of the constant inputs."""

    def __init__(
        self,
        executor: Executor,
        replica: RankGroup,
        decoder: DecoderSpec,
        command: messages.CreateDecoder,
        constants: Mapping[str, Array],
    ) -> None:
        self._executor, self._replica, self._command, self._constants = executor, replica, command, constants
        self._sampling_rank = next(rank for rank in replica.ranks if rank in decoder.logits.ranks)
        self._restart_count: int | None = None  # of the workers that have the cache

    def allocate(self) -> None:
        """Create an empty cache. If the workers are not running, that restarts them."""

        def record_restart_count(_: object) -> None:
            self._restart_count = self._executor.restart_count

        commands = dict.fromkeys(self._replica.ranks, (self._command, self._constants))
        self._executor.run(ControlJob(self._replica, lambda _: dict(commands), record_restart_count))

    def run_batch(self, batch: Batch) -> list[messages.SampledToken | None]:
        """Run one step, and return a token for each of its rules. After an error, the cache's content is undefined."""
        command = messages.RunDecoder(self._command.key, batch.rows, batch.copies)

        def build_commands(_: JobContext) -> dict[int, tuple[messages.Command, messages.Values]]:
            if self._restart_count != self._executor.restart_count:
                raise CacheLostError("The workers have restarted.")
            return dict.fromkeys(self._replica.ranks, (command, {}))

        job = ControlJob(self._replica, build_commands, lambda responses: responses[self._sampling_rank][0])
        response: messages.SampledTokens = self._executor.run(job)
        return list(response.tokens)
