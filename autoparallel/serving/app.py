"""The ASGI application: routes, limits, and the HTTP status of each failure."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from autoparallel.errors import (
    AutoParallelError,
    InputError,
    OperatorError,
    QueueFullError,
    RankDiedError,
    RestartError,
)
from autoparallel.formats.values import Value
from autoparallel.runtime import Session
from autoparallel.serving import compression, protocol
from autoparallel.serving.connections import Timeouts
from autoparallel.serving.metrics import Metrics
from autoparallel.serving.protocol import InferenceRequest

_MAX_INLINE_BYTES = 16 * 1024  # converting more to or from JSON may block the event loop for milliseconds
_CLIENT_CLOSED_REQUEST = 499  # nginx's status code for it
_MAX_ERROR_LENGTH = 4096  # an error may quote the request
_MAX_REPOSITORY_BODY_BYTES = 4096
_PLATFORM = "onnxruntime_onnx"
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "model_repository")

type _Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_pending_count: int
    token: str | None = None  # the bearer token that all routes except /v2/health require
    timeouts: Timeouts = field(default_factory=Timeouts)


class _RepositoryRequest(msgspec.Struct, frozen=True):
    ready: bool = False
    parameters: dict[str, msgspec.Raw] = msgspec.field(default_factory=dict)


def build_application(
    sessions: Mapping[str, Session], limits: Limits, build_routes: Callable[[Server], list[BaseRoute]] = lambda _: []
) -> Starlette:
    """Return the application for `sessions`, which maps model names to sessions that share one set of ranks.

    `build_routes` returns the routes of other protocols.
    """
    server = Server(sessions, limits)
    require_token = server.require_token
    routes = [
        Route("/v2/health/live", server.get_liveness),
        Route("/v2/health/ready", server.get_readiness),
        Route("/v2", require_token(server.get_server_metadata)),
        Route("/metrics", require_token(server.get_metrics)),
        Route("/v2/repository/index", require_token(server.list_models), methods=["POST"]),
        Route("/v2/repository/models/{name}/load", require_token(server.load_model), methods=["POST"]),
        Route("/v2/repository/models/{name}/unload", require_token(server.unload_model), methods=["POST"]),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/1"):
        routes += [
            Route(model, require_token(server.get_model_metadata)),
            Route(f"{model}/config", require_token(server.get_model_config)),
            Route(f"{model}/ready", require_token(server.get_model_readiness)),
            Route(f"{model}/infer", require_token(server.infer), methods=["POST"]),
        ]
    handlers = dict.fromkeys((HTTPException, ClientDisconnect, AutoParallelError, Exception), _handle_error)
    return Starlette(routes=[*routes, *build_routes(server)], exception_handlers=handlers)


async def _handle_error(request: Request, error: Exception) -> Response:
    status, message, headers = describe_error(error)
    return JSONResponse({"error": message}, status, headers)


def describe_error(error: Exception) -> tuple[int, str, Mapping[str, str] | None]:
    """Return the status, the message and the headers of the response to `error`."""
    message, headers = str(error), None
    if isinstance(error, HTTPException):
        message, headers = error.detail, error.headers
    elif not isinstance(error, AutoParallelError):
        message = f"The server failed with {type(error).__name__}."
    if (status := get_status(error)) == 503:
        headers = {"Retry-After": "1"}
    if status != 500:  # the tracebacks would keep the request's tensors until the next garbage collection
        error.__traceback__ = error.__cause__ = error.__context__ = None
    return status, message[:_MAX_ERROR_LENGTH].encode(errors="replace").decode(), headers


def get_status(error: Exception) -> int:
    match error:
        case HTTPException():
            return error.status_code
        case ClientDisconnect():
            return _CLIENT_CLOSED_REQUEST
        case QueueFullError() | RankDiedError():
            return 503
        case InputError() | OperatorError() if not isinstance(error, RestartError):
            return 400
    return 500


class Server:
    def __init__(self, sessions: Mapping[str, Session], limits: Limits) -> None:
        self._sessions, self._limits = sessions, limits
        self._executor = next(iter(sessions.values())).executor
        self._pending_count = 0
        self._receiving_bytes = 0  # the total size of all partly received bodies
        self.metrics = Metrics()
        self.metrics.pending_requests.set_function(lambda: self._pending_count)
        self.metrics.restarts.set_function(lambda: self._executor.restart_count)

    def require_token(self, endpoint: _Endpoint) -> _Endpoint:
        async def call_endpoint(request: Request) -> Response:
            self.check_token(request)
            return await endpoint(request)

        return call_endpoint

    def check_token(self, request: Request) -> None:
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        token = self._limits.token
        is_bearer = scheme.lower() == "bearer"
        if token and not (is_bearer and secrets.compare_digest(credentials.strip().encode(), token.encode())):
            raise HTTPException(401, "Give the server's bearer token.", {"WWW-Authenticate": "Bearer"})

    async def get_liveness(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def get_readiness(self, request: Request) -> Response:
        is_ready = self._executor.check_health()
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    async def get_model_readiness(self, request: Request) -> Response:
        name, is_ready = self._get_model(request)[0], self._executor.check_health()
        return JSONResponse({"name": name, "ready": is_ready}, 200 if is_ready else 503)

    async def get_server_metadata(self, request: Request) -> Response:
        version = metadata.version("onnx-autoparallel")
        return JSONResponse({"name": "autoparallel", "version": version, "extensions": _EXTENSIONS})

    async def get_model_metadata(self, request: Request) -> Response:
        name, session = self._get_model(request)
        inputs, outputs = (
            [protocol.build_tensor_metadata(spec) for spec in specs if protocol.is_servable(spec)]
            for specs in (session.manifest.inputs, session.manifest.outputs)
        )
        model = {"name": name, "versions": ["1"], "platform": _PLATFORM}
        return JSONResponse(model | {"inputs": inputs, "outputs": outputs})

    async def get_model_config(self, request: Request) -> Response:
        """`max_batch_size` is 0, which tells Triton's clients that `dims` includes the batch dim."""
        name, session = self._get_model(request)
        inputs = [
            protocol.build_tensor_config(spec) | {"format": "FORMAT_NONE", "optional": spec.default is not None}
            for spec in filter(protocol.is_servable, session.manifest.inputs)
        ]
        outputs = list(map(protocol.build_tensor_config, filter(protocol.is_servable, session.manifest.outputs)))
        config = {"name": name, "platform": _PLATFORM, "backend": "onnxruntime", "max_batch_size": 0}
        return JSONResponse(config | {"input": inputs, "output": outputs})

    async def list_models(self, request: Request) -> Response:
        options, is_ready = await self._read_repository_request(request), self._executor.check_health()
        names = self._sessions if is_ready or not options.ready else ()
        state = "READY" if is_ready else "UNAVAILABLE"
        return JSONResponse([{"name": name, "version": "1", "state": state} for name in names])

    async def load_model(self, request: Request) -> Response:
        """Succeed for a model that is already loaded, unless the request overrides its configuration or files."""
        name = self._get_model(request)[0]
        if parameters := (await self._read_repository_request(request)).parameters:
            raise InputError(f"The model {name!r} cannot be reloaded with the parameters {', '.join(parameters)}.")
        if not self._executor.check_health():
            raise HTTPException(503, f"The model {name!r} is not loaded, since the ranks are down.")
        return JSONResponse({})

    async def unload_model(self, request: Request) -> Response:
        raise InputError(f"The model {self._get_model(request)[0]!r} cannot be unloaded while the server runs.")

    async def get_metrics(self, request: Request) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> Response:
        (name, session), start, status = self._get_model(request), time.perf_counter(), 500
        try:
            async with self.admit_request(request) as body:
                response = await self._build_response(request, body, name, session)
            status = response.status_code
            return response
        except Exception as error:
            status = get_status(error)
            raise
        finally:
            self.metrics.record_request(name, status, time.perf_counter() - start)

    @asynccontextmanager
    async def admit_request(self, request: Request) -> AsyncGenerator[bytes]:
        """Yield the body of `request`, which counts as pending until the context exits."""
        self._check_queue_capacity()
        body = await self._receive_body(request, self._limits.max_body_bytes)
        # Only a complete request counts, so that stalled uploads cannot fill the queue.
        self._check_queue_capacity()
        self._pending_count += 1
        try:
            yield body
        finally:
            self._pending_count -= 1

    def _check_queue_capacity(self) -> None:
        if self._pending_count >= self._limits.max_pending_count:
            raise QueueFullError(f"The queue is full: {self._limits.max_pending_count} requests are pending.")

    async def _build_response(self, request: Request, body: bytes, name: str, session: Session) -> Response:
        max_plain_bytes = len(body) if _get_encoding(request) == "identity" else self._limits.max_body_bytes
        inference = await _offload_if_large(max_plain_bytes, self._decode_request, request, body, session)
        try:
            results = await self._run_inference(request, session, inference)
        except RankDiedError:  # retry once: the rank may have died before this request arrived
            results = await self._run_inference(request, session, inference)
        byte_count = sum(result.nbytes for result in results)
        content, header_length = await _offload_if_large(byte_count, protocol.write_response, name, inference, results)
        if header_length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {protocol.HEADER_LENGTH: str(header_length)}, "application/octet-stream")

    def decompress_body(self, request: Request, body: bytes) -> bytes:
        if (encoding := _get_encoding(request)) in compression.ENCODINGS:
            max_bytes = self._limits.max_body_bytes
            if (plain := compression.decompress_body(body, max_bytes)) is None:
                raise HTTPException(413, f"The decompressed request is larger than {max_bytes:,} bytes.")
            body = plain
        elif encoding != "identity":
            raise HTTPException(415, f"The request's encoding is {encoding!r}; give it plain, or as gzip or deflate.")
        return body

    def _decode_request(self, request: Request, body: bytes, session: Session) -> InferenceRequest:
        body = self.decompress_body(request, body)
        specs = session.manifest.outputs
        servable = [spec.name for spec in specs if protocol.is_servable(spec)]
        inference = protocol.read_request(body, request.headers.get(protocol.HEADER_LENGTH), servable)
        if unsupported := [spec.name for spec in specs if spec.name in inference.outputs and spec.name not in servable]:
            raise InputError(f"The protocol has no type for the output '{unsupported[0]}'.")
        return inference

    async def _run_inference(self, request: Request, session: Session, inference: InferenceRequest) -> list[Value]:
        future = session.run_async(list(inference.outputs), inference.feeds, last_position=inference.last_position)
        return await await_unless_disconnected(request, asyncio.wrap_future(future))

    def _get_model(self, request: Request) -> tuple[str, Session]:
        name = request.path_params["name"]
        if name not in self._sessions:
            raise HTTPException(404, f"There is no model {name!r}, only {', '.join(map(repr, self._sessions))}.")
        return name, self._sessions[name]

    async def _read_repository_request(self, request: Request) -> _RepositoryRequest:
        body = await self._receive_body(request, _MAX_REPOSITORY_BODY_BYTES)
        try:
            return msgspec.json.decode(body or b"{}", type=_RepositoryRequest)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The request cannot be read: {error}.") from error

    async def _receive_body(self, request: Request, max_bytes: int) -> bytes:
        """Read a body of at most `max_bytes`. All incomplete bodies together may be as large as a full queue."""
        limits, body = self._limits, bytearray()
        _check_body_size(int(request.headers.get("Content-Length", 0)), max_bytes)
        try:
            async with asyncio.timeout(limits.timeouts.body_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._receiving_bytes += len(chunk)
                    _check_body_size(len(body), max_bytes)
                    if self._receiving_bytes > limits.max_pending_count * limits.max_body_bytes:
                        raise QueueFullError(f"The server is receiving {self._receiving_bytes:,} bytes of requests.")
        except TimeoutError:
            message = f"The request's body did not arrive within {limits.timeouts.body_seconds:g} seconds."
            raise HTTPException(408, message, {"Connection": "close"}) from None
        finally:
            self._receiving_bytes -= len(body)
        return bytes(body)


def _get_encoding(request: Request) -> str:
    return request.headers.get("Content-Encoding", "identity").lower()


def _check_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HTTPException(413, f"The request is larger than {max_bytes:,} bytes.")


async def _offload_if_large[T](byte_count: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, on a thread if `byte_count` is large, so that the event loop stays responsive."""
    return await asyncio.to_thread(function, *arguments) if byte_count > _MAX_INLINE_BYTES else function(*arguments)


async def await_unless_disconnected[T](request: Request, result: asyncio.Future[T]) -> T:
    """Return the value of `result`. If the client disconnects first, cancel `result` and raise ClientDisconnect."""
    disconnect = asyncio.ensure_future(request.receive())  # after the body, the only possible event is a disconnect
    try:
        futures: list[asyncio.Future[Any]] = [result, disconnect]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        disconnect.cancel()
