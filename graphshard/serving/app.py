"""The HTTP routes: reading a request within its limits, and sending its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import msgspec
import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphshard.errors import GraphshardError
from graphshard.serving.access import AccessPolicy
from graphshard.serving.dispatcher import AnyBatcher, Dispatcher, Ticket
from graphshard.serving.metrics import Metrics
from graphshard.serving.protocol import ApiError, Json

MAX_BODY = 8 << 20
PATIENCE = 60  # seconds for a client to send its body, or to take more of its answer
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_HEALTH, _METRICS, _MODELS = "/health", "/metrics", "/v1/models"
_PATHS = CHAT, COMPLETIONS, EMBEDDINGS, _HEALTH, _METRICS, _MODELS
_CLIENT_LEFT = 499  # as nginx counts it
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """To a request that has been checked: its work for the batcher, and its answer from that."""

    @property
    def requests(self) -> Sequence[Any]: ...

    def answer(
        self, ticket: Ticket, metrics: Metrics
    ) -> Awaitable[Json] | AsyncIterator[list[Json]]:
        """One object, or the events of a stream, as many at a time as are ready."""


class Service(Protocol):
    name: str
    context_length: int

    @property
    def batcher(self) -> AnyBatcher: ...

    @property
    def routes(self) -> Mapping[str, Callable[[bytes], Reply]]: ...


def make_app(
    service: Service, dispatcher: Dispatcher, policy: AccessPolicy, metrics: Metrics
) -> ASGIApp:
    # FastAPI's telemetry would hand requests to any exporter that the environment sets up.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "graphshard",
        "max_model_len": service.context_length,
    }

    @app.get(_MODELS)
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get(_MODELS + "/{name:path}")
    async def model(name: str) -> Response:
        if name != service.name:
            raise ApiError(404, f"the only model here is {service.name}", "model_not_found")
        return _json(card)

    @app.api_route(_HEALTH, methods=["GET", "HEAD"])
    async def health() -> Response:
        dispatcher.check_health()
        return _json({"status": "ok"})

    @app.get(_METRICS)
    async def figures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def answer(prepare: Callable[[bytes], Reply], body: bytes, send: Send) -> None:
        with dispatcher.ticket() as ticket:
            began = time.monotonic()
            reply = await asyncio.to_thread(prepare, body)  # tokenizing may take a while
            ticket.submit(reply.requests)
            if isinstance(result := reply.answer(ticket, metrics), AsyncIterator):
                await _stream(result, send)
            else:
                await _send(_json(await result), send)
            metrics.duration.observe(time.monotonic() - began)

    async def post(path: str, request: Request) -> Response:
        if not (prepare := service.routes.get(path)):
            raise ApiError(400, f"this model answers only at {' and '.join(service.routes)}")
        return _WhileConnected(partial(answer, prepare, await _read(request)))

    for path in CHAT, COMPLETIONS, EMBEDDINGS:
        app.add_route(path, partial(post, path), methods=["POST"])
    for kind in ApiError, GraphshardError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _handle)
    return partial(_guarded, app, policy, metrics)


async def _guarded(
    app: ASGIApp, policy: AccessPolicy, metrics: Metrics, scope: Scope, receive: Receive, send: Send
) -> None:
    """Every request passes here first, whatever its path."""
    path, begun, status = scope["path"], _CLIENT_LEFT, _CLIENT_LEFT

    async def send_and_note(message: Message) -> None:
        nonlocal begun, status
        await send(message)
        if message["type"] == "http.response.start":
            begun = message["status"]
        elif not message.get("more_body"):
            status = message.get("outcome", begun)

    try:
        policy.check(Headers(scope=scope), needs_key=path != _HEALTH)
        await app(scope, receive, send_and_note)
    except ApiError as error:
        await _send(_failure(error), send_and_note)
    finally:
        metrics.requests.labels(path if path in _PATHS else "other", status).inc()


async def _read(request: Request) -> bytes:
    # A browser asks leave before it sends this type, and gets none.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError(415, "send the header `Content-Type: application/json`")
    too_large = partial(ApiError, 413, f"a body may have {MAX_BODY >> 20} MiB", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY:
                    raise too_large()
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {PATIENCE} s") from None
    return bytes(body)


class _WhileConnected(Response):
    """Stops answering when the client leaves, even if nothing has been sent yet."""

    def __init__(self, answer: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(PATIENCE):
                await send(message)

        answering = asyncio.ensure_future(self._answer(send_in_time))
        leaving = asyncio.ensure_future(receive())  # the body has been read
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done() and not isinstance(answering.exception(), TimeoutError):
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()


async def _stream(events: AsyncIterator[list[Json]], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    end, outcome = b"data: [DONE]\n\n", 200
    try:
        async for ready in events:
            await send({"type": "http.response.body", "body": _events(ready), "more_body": True})
    except ApiError as error:
        end, outcome = _events([error.body]) + end, error.status
    await send({"type": "http.response.body", "body": end, "outcome": outcome})


def _events(objects: Sequence[Json]) -> bytes:
    events = b"".join([b"data: %b\n\n" % msgspec.json.encode(each) for each in objects])
    if not events.isascii():  # some clients split lines wherever Python's `splitlines` does
        for separator in "\x85\u2028\u2029":
            events = events.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return events


async def _send(response: Response, send: Send) -> None:
    start = {"status": response.status_code, "headers": response.raw_headers}
    await send({"type": "http.response.start", **start})
    await send({"type": "http.response.body", "body": response.body})


async def _handle(request: Request, error: Exception) -> Response:
    match error:
        case ApiError() | GraphshardError():
            return _failure(ApiError.of(error))
        case HTTPException():
            return _failure(ApiError(error.status_code, f"{error.detail}: see docs/serving.md"))
        case ClientDisconnect():
            return Response(status_code=_CLIENT_LEFT)
    return _failure(ApiError(500, "the server has failed: its log says where"))


def _failure(error: ApiError) -> Response:
    return _json(error.body, error.status, _ERROR_HEADERS.get(error.status))


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
