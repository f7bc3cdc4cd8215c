"""The ASGI application under /v1. It shares the token, the queue and the metrics of the server."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import Receive, Scope, Send

from autoparallel.errors import AutoParallelError
from autoparallel.serving.app import Server, await_unless_disconnected, describe_error, get_status
from autoparallel.serving.openai.backends import Backends
from autoparallel.serving.openai.completions import Generation
from autoparallel.serving.openai.errors import FieldError, format_error
from autoparallel.serving.openai.metrics import GenerationMetrics
from autoparallel.serving.openai.prompts import PromptEncoder
from autoparallel.serving.openai.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    ModelRequest,
    parse_request,
)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise delay the events
]

type _Events = AsyncGenerator[dict[str, Any]]
type _Result = dict[str, Any] | _Events


def build_routes(backends: Backends, server: Server) -> list[BaseRoute]:
    api = _Api(backends, server)
    routes = [
        Route("/models", server.require_token(api.list_models)),
        Route("/models/{name:path}", server.require_token(api.get_model)),
        Route("/chat/completions", _Endpoint(api, ChatRequest, api.generate_text), methods=["POST"]),
        Route("/completions", _Endpoint(api, CompletionRequest, api.generate_text), methods=["POST"]),
        Route("/embeddings", _Endpoint(api, EmbeddingRequest, api.compute_embeddings), methods=["POST"]),
    ]
    handlers = dict.fromkeys((HTTPException, AutoParallelError, Exception), _handle_error)
    return [Mount("/v1", Starlette(routes=routes, exception_handlers=handlers))]


async def _handle_error(request: Request, error: Exception) -> Response:
    status, message, headers = describe_error(error)
    return JSONResponse(format_error(error, status, message), status, headers)


class _Api:
    def __init__(self, backends: Backends, server: Server) -> None:
        self.server, self._backends, self._created = server, backends, int(time.time())
        if not isinstance(engine := backends.engine, str):
            self._encoder, self._metrics = PromptEncoder(engine), GenerationMetrics(engine, server.metrics.registry)

    @property
    def default_name(self) -> str:
        """The only model, if any can answer."""
        return next(iter(self._backends.sessions))

    def check_model(self, name: str) -> None:
        if name not in (names := self._backends.sessions):
            message = f"There is no model {name!r}, only {', '.join(map(repr, names))}."
            raise FieldError("model", message, "model_not_found", 404)

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._describe_model, self._backends.sessions))})

    async def get_model(self, request: Request) -> Response:
        self.check_model(name := request.path_params["name"])
        return JSONResponse(self._describe_model(name))

    async def generate_text(self, request: ChatRequest | CompletionRequest, start_time: float) -> _Result:
        if isinstance(engine := self._backends.engine, str):
            raise FieldError("model", f"{request.model!r} has no completions. {engine}", "unsupported_value")
        if isinstance(request, ChatRequest):
            encoded = await asyncio.to_thread(self._encoder.encode_chat, request)
        else:
            encoded = await asyncio.to_thread(self._encoder.encode_completion, request)
        generation = Generation(engine, self._metrics, request, encoded, start_time)
        return generation.stream_events() if request.stream else await generation.build_response()

    async def compute_embeddings(self, request: EmbeddingRequest, start_time: float) -> _Result:
        if isinstance(embedder := self._backends.embedder, str):
            raise FieldError("model", f"{request.model!r} has no embeddings. {embedder}", "unsupported_value")
        return await embedder.build_response(request)

    def _describe_model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "autoparallel"}


@dataclass(frozen=True)
class _Endpoint[Body: ModelRequest]:
    """An ASGI application rather than a function that returns a response, so that a stream stays in the queue."""

    api: _Api
    schema: type[Body]
    compute_result: Callable[[Body, float], Awaitable[_Result]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, server, start_time, status = Request(scope, receive), self.api.server, time.perf_counter(), 500
        server.check_token(request)
        try:
            async with server.admit_request(request) as body:
                task = asyncio.ensure_future(self._send_response(request, body, send, start_time))
                status = await await_unless_disconnected(request, task)
        except Exception as error:
            status = get_status(error)
            if not isinstance(error, ClientDisconnect):  # a stream may have sent its status already
                raise
        finally:
            server.metrics.record_request(self.api.default_name, status, time.perf_counter() - start_time)

    async def _send_response(self, request: Request, body: bytes, send: Send, start_time: float) -> int:
        """Return the status for the metrics."""
        decompress_body = self.api.server.decompress_body
        parsed = await asyncio.to_thread(lambda: parse_request(decompress_body(request, body), self.schema))
        self.api.check_model(parsed.model)
        result = await self.compute_result(parsed, start_time)
        if not isinstance(result, dict):
            return await _send_events(result, send)
        content = await asyncio.to_thread(msgspec.json.encode, result)
        await Response(content, media_type="application/json")(request.scope, request.receive, send)
        return 200


async def _send_events(events: _Events, send: Send) -> int:
    """Send server-sent events, and return the status for the metrics. An error before the first event is raised."""

    async def send_data(data: bytes, more_body: bool = True) -> None:
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more_body})

    status, last_data = 200, b"[DONE]"
    async with aclosing(events):
        first_event = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send_data(msgspec.json.encode(first_event))
        try:
            async for event in events:
                await send_data(msgspec.json.encode(event))
        except AutoParallelError as error:
            status, message, _ = describe_error(error)
            last_data = msgspec.json.encode(format_error(error, status, message))
    await send_data(last_data, more_body=False)
    return status
