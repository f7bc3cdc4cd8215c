"""Runs the choices of a request on the engine, and builds its response or the events of its stream."""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import numpy as np

from autoparallel.errors import AutoParallelError
from autoparallel.generation import Completion, Engine
from autoparallel.generation.sequence import Sequence
from autoparallel.serving.openai.metrics import GenerationMetrics
from autoparallel.serving.openai.prompts import EncodedRequest
from autoparallel.serving.openai.requests import ChatRequest, GenerationRequest


class Generation:
    """The work for one request, which arrived at `start_time` of `time.perf_counter`."""

    def __init__(
        self,
        engine: Engine,
        metrics: GenerationMetrics,
        request: GenerationRequest,
        encoded: EncodedRequest,
        start_time: float,
    ) -> None:
        self._engine, self._metrics, self._request, self._encoded = engine, metrics, request, encoded
        self._start_time, self._generated_count = start_time, 0
        self._cached_counts: dict[int, int] = {}  # by the prompt's index
        id_prefix, object_type = ("cmpl", "text_completion")
        if isinstance(request, ChatRequest):
            id_prefix, object_type = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        response_id, created = f"{id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self._header = {"id": response_id, "object": object_type, "created": created, "model": request.model}

    async def build_response(self) -> dict[str, Any]:
        async with aclosing(self.stream_events()) as events:
            async for _ in events:
                pass
        choices = [{"index": index} | choice.build_result() for index, choice in enumerate(self._encoded.choices)]
        return self._header | {"choices": choices, "usage": self._build_usage()}

    async def stream_events(self) -> AsyncGenerator[dict[str, Any]]:
        """Closing the generator cancels the request."""
        include_usage = self._request.stream_options.include_usage
        header = self._header | ({"usage": None} if include_usage else {})
        async with aclosing(self._generate_chunks()) as chunks:
            async for index, chunk in chunks:
                self._record_chunk(index, chunk)
                if delta := self._encoded.choices[index].append_chunk(chunk):
                    yield header | {"choices": [{"index": index} | delta]}
        if include_usage:
            yield header | {"choices": [], "usage": self._build_usage()}

    async def _generate_chunks(self) -> AsyncGenerator[tuple[int, Completion]]:
        """Yield each chunk with its choice's index. At most `max_sequences` choices are in the engine at once."""
        loop, request, encoded = asyncio.get_running_loop(), self._request, self._encoded
        chunks = asyncio.Queue[tuple[int, Completion | AutoParallelError]]()
        sequences, is_closed = list[Sequence](), threading.Event()

        def receive_chunk(index: int, chunk: Completion | AutoParallelError) -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(chunks.put_nowait, (index, chunk))

        def submit_choice(index: int) -> None:
            prompt, seed = encoded.prompts[index // request.n], _derive_seed(request.seed, index % request.n)
            sequences.append(self._engine.submit(prompt, partial(receive_chunk, index), seed=seed, **encoded.sampling))
            if is_closed.is_set():  # the request was cancelled while this thread ran
                sequences[-1].cancel()

        remaining_indices, unfinished_count = deque(range(len(encoded.choices))), 0
        try:
            while remaining_indices or unfinished_count:
                while remaining_indices and unfinished_count < self._engine.max_sequences:
                    await asyncio.to_thread(submit_choice, remaining_indices.popleft())  # it may compile a grammar
                    unfinished_count += 1
                index, chunk = await chunks.get()
                if isinstance(chunk, AutoParallelError):
                    raise chunk
                unfinished_count -= chunk.finish_reason is not None
                yield index, chunk
        finally:
            is_closed.set()
            for sequence in sequences:
                sequence.cancel()

    def _record_chunk(self, index: int, chunk: Completion) -> None:
        if not self._generated_count:
            self._metrics.first_token_latency.observe(time.perf_counter() - self._start_time)
        self._generated_count += len(chunk.token_ids)
        self._metrics.generated_tokens.inc(len(chunk.token_ids))
        if (prompt_index := index // self._request.n) not in self._cached_counts:  # a prompt counts once
            self._cached_counts[prompt_index] = chunk.cached_token_count
            self._metrics.prompt_tokens.inc(chunk.prompt_token_count)
            self._metrics.cached_prompt_tokens.inc(chunk.cached_token_count)

    def _build_usage(self) -> dict[str, Any]:
        prompt_count = sum(map(len, self._encoded.prompts))
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": self._generated_count,
            "total_tokens": prompt_count + self._generated_count,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_counts.values())},
        }


def _derive_seed(seed: int | None, choice_index: int) -> int | None:
    """The first choice has `seed` itself. With `seed + choice_index`, adjacent seeds would share their choices."""
    if seed is None or not choice_index:
        return seed
    return int(np.random.SeedSequence(seed % 2**64, spawn_key=[choice_index]).generate_state(1, np.uint64)[0])
