"""The public interface of text generation."""

import operator
import queue
import weakref
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from autoparallel.errors import AutoParallelError, InputError, suggest_name
from autoparallel.formats import FilePath
from autoparallel.formats.decoder import DecoderSpec, describe_decoder
from autoparallel.formats.directory_snapshot import compute_fingerprint
from autoparallel.formats.manifest import Manifest
from autoparallel.formats.model_io import convert_feed, decode_default
from autoparallel.formats.values import Array
from autoparallel.generation.batching_loop import BatchingLoop, EngineStatus, Lane
from autoparallel.generation.capacity import Capacity, choose_capacity
from autoparallel.generation.completion import Completion, concatenate_chunks
from autoparallel.generation.model_config import read_model_config
from autoparallel.generation.remote_cache import RemoteCache
from autoparallel.generation.sampling_params import SamplingParams, parse_sampling_params
from autoparallel.generation.scheduler import Scheduler, SchedulerConfig
from autoparallel.generation.sequence import Listener, Sequence
from autoparallel.runtime import Session, list_replicas, messages

if TYPE_CHECKING:
    from autoparallel.generation.grammar import GrammarCompiler
    from autoparallel.generation.tokenizer import Tokenizer

type Prompt = str | list[int] | list[Mapping[str, Any]] | Array


class Engine:
    """Generates text with a partitioned decoder. Any number of threads may call it, and their requests share steps.

    Args:
        directory: The output of `partition` for a decoder with a KV cache. Text needs its tokenizer there too.
        max_sequences: The number of sequences that are generated at once. Others wait. The default is 8 for each
            replica, or as many as the memory limit allows.
        max_length: The maximum number of tokens of a prompt and its completion. The default is the model's context
            length, but at most 8,192 and at most what the memory limit allows.
        inputs: Values for any other inputs of the model, such as LoRA matrices. They are the same in every step.
        **options: Keyword arguments of `Session`, such as `threads`, `provider` or `hostfile`.

    Attributes:
        max_sequences: As given, or its default.
        max_length: As given, or its default.
        session: A `Session` for the same model, on the same workers.

    Raises:
        InputError: If an argument is invalid, or the model is not a decoder with a KV cache.
        MemoryLimitError: If the requested cache exceeds the memory limit that the model was partitioned with.
    """

    def __init__(
        self,
        directory: FilePath,
        *,
        max_sequences: int | None = None,
        max_length: int | None = None,
        inputs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._directory = Path(directory).absolute()
        manifest = Manifest.read(directory, require_files=False)
        self._decoder = decoder = describe_decoder(manifest)
        self._config = read_model_config(self._directory)
        constants = _check_constants(decoder, inputs or {})
        replica_count, context_length = len(list_replicas(manifest)), self._config.context_length
        capacity = choose_capacity(manifest, decoder, replica_count, context_length, max_sequences, max_length)
        self.max_sequences, self.max_length = max_sequences or capacity.slot_count * replica_count, capacity.max_length
        with ExitStack() as on_failure:
            self.session = on_failure.enter_context(Session(directory, **options))
            lanes = _create_lanes(self.session, decoder, capacity, constants)
            self._loop = BatchingLoop(lanes, self.max_sequences)
            on_failure.pop_all()
        # The loop's threads would keep the workers running after the engine is garbage collected.
        weakref.finalize(self, self._loop.start_draining).atexit = False

    @property
    def has_tokenizer(self) -> bool:
        """Whether the output directory has a tokenizer.json, which prompts and results in text form need."""
        return (self._directory / "tokenizer.json").exists()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Reading it raises InputError if there is none."""
        if not self.has_tokenizer:
            raise InputError(
                f"Text needs a tokenizer, and {self._directory} has no tokenizer.json.\n"
                "Partition the directory that has the model and its tokenizer, or give the prompt as token ids."
            )
        try:
            from autoparallel.generation.tokenizer import Tokenizer
        except ModuleNotFoundError as error:
            raise InputError(f"Text needs the package {error.name}.\nInstall the extra 'generate'.") from None
        return Tokenizer(self._directory)

    @property
    def status(self) -> EngineStatus:
        """The numbers of running and waiting sequences, and of cached tokens."""
        return self._loop.get_status()

    def generate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """Generate the continuation of `prompt`, and wait for its end.

        Args:
            prompt: A text, a list of chat messages with "role" and "content", or a list of token ids.
            **sampling: The attributes of `SamplingParams`, such as `max_tokens` and `temperature`.

        Returns:
            The generated tokens and their text.

        Raises:
            InputError: If an argument is invalid, the prompt is too long, or the engine is closed.
            AutoParallelError: If the workers fail repeatedly on this request.
        """
        return concatenate_chunks(list(self.stream(prompt, **sampling)))

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Completion]:
        """Return an iterator with one chunk per token. Closing or dropping it cancels the request.

        Args:
            prompt: As for `generate`.
            **sampling: As for `generate`.
        """
        chunks = queue.SimpleQueue[Completion | AutoParallelError]()
        sequence = self._create_sequence(prompt, parse_sampling_params(sampling), chunks.put)

        def read_chunks() -> Iterator[Completion]:
            try:
                self._loop.add_sequence(sequence)
                while isinstance(chunk := chunks.get(), Completion):
                    yield chunk
                    if chunk.finish_reason:
                        return
                raise chunk
            finally:
                sequence.cancel()

        return read_chunks()

    def submit(self, prompt: Prompt, listener: Listener, **sampling: Any) -> Sequence:
        """Start a request without waiting, for use from an event loop.

        Args:
            prompt: As for `generate`.
            listener: Is called on the engine's thread with each chunk, or with an error. It must return quickly,
                and must not wait for another request. If it raises an exception, this request is cancelled.
            **sampling: As for `generate`.

        Returns:
            An object whose method `cancel()` ends the request.
        """
        sequence = self._create_sequence(prompt, parse_sampling_params(sampling), listener)
        self._loop.add_sequence(sequence)
        return sequence

    def close(self) -> None:
        """Stop the workers. Unfinished requests raise InputError."""
        self._loop.close()
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        backend = self.tokenizer.backend
        from autoparallel.generation.grammar import GrammarCompiler

        return GrammarCompiler(backend, self._decoder.vocabulary_size, self._config.end_token_ids)

    def _create_sequence(self, prompt: Prompt, params: SamplingParams, listener: Listener) -> Sequence:
        token_ids, vocabulary_size = self._encode_prompt(prompt), self._decoder.vocabulary_size
        if not 0 < len(token_ids) < self.max_length:
            raise InputError(
                f"The prompt must have 1 to {self.max_length - 1} tokens, got {len(token_ids)}.\n"
                f"The engine's max_length is {self.max_length}, which includes the generated tokens."
            )
        for name, ids in {"The prompt": token_ids, "logit_bias": params.logit_bias}.items():
            if (invalid := next((id_ for id_ in ids if not 0 <= id_ < vocabulary_size), None)) is not None:
                raise InputError(f"{name} has the token id {invalid}, outside the vocabulary of {vocabulary_size}.")
        text_stream = grammar = None
        if params.stop_strings or (self.has_tokenizer and (isinstance(prompt, str) or find_spec("tokenizers"))):
            backend = self.tokenizer.backend
            from autoparallel.generation.text_stream import TextStream

            text_stream = TextStream(backend, token_ids, params.stop_strings)
        if (schema := params.json_schema) is not None:
            grammar = self._grammar_compiler.compile_schema(schema)
        return Sequence(token_ids, params, listener, self.max_length, self._config.end_token_ids, text_stream, grammar)

    def _encode_prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode_text(prompt)
        if isinstance(prompt, list | tuple) and prompt and all(isinstance(item, Mapping) for item in prompt):
            return self.tokenizer.encode_chat(prompt)
        if not isinstance(prompt, bytes | bytearray | Set | Mapping):  # these may iterate over integers too
            with suppress(TypeError):
                return list(map(operator.index, prompt))
        raise InputError("prompt must be a string, a list of chat messages or a flat list of token ids.")


def _create_lanes(
    session: Session, decoder: DecoderSpec, capacity: Capacity, constants: dict[str, Array]
) -> list[Lane]:
    """Allocate the caches: one for each replica, or several if pipeline stages can work on different sequences."""
    manifest, lanes = session.manifest, list[Lane]()
    replicas, fingerprint = list_replicas(manifest), compute_fingerprint(manifest)
    group_count = min(len(replicas[0].stages), capacity.slot_count) if manifest.concurrency.stages_overlap else 1
    for slot_count in map(len, np.array_split(range(capacity.slot_count), group_count)):
        config = SchedulerConfig(
            slot_count, capacity.chunk_length, decoder.can_batch, decoder.can_truncate, decoder.is_ragged
        )
        for replica in replicas:
            command = messages.CreateDecoder(len(lanes), fingerprint, slot_count, capacity.max_length)
            cache = RemoteCache(session.executor, replica, decoder, command, constants)
            cache.allocate()
            lanes.append((Scheduler(config), cache))
    return lanes


def _check_constants(decoder: DecoderSpec, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Return the value of each constant input: the one in `inputs`, or else its default."""
    specs = {spec.name: spec for spec in decoder.constant_inputs}
    for name in inputs.keys() - specs.keys():
        raise InputError(f"inputs has '{name}', which is no constant input of the model. {suggest_name(name, specs)}")
    if missing := [name for name, spec in specs.items() if name not in inputs and not spec.default]:
        raise InputError(f"The model also has the input '{missing[0]}'.\nGive its value in Engine(inputs=...).")
    return {
        name: convert_feed(spec, inputs[name]) if name in inputs else decode_default(spec)
        for name, spec in specs.items()
    }
