"""HTTP checks: the API key, the size of a body, and clients that disconnect or stop reading."""

import asyncio
import json
import secrets
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanobatch.request.openai_bodies import Refusal
from nanobatch.request.openai_replies import error_body

T = TypeVar("T")

# Without timeouts, one silent client could hold its rows for good, and keep the server from stopping.
BODY_SECONDS = 30  # to send its request
READ_SECONDS = 30  # to read one piece of the reply
PIECE = 2**16  # bytes
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as an error may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(body) + "\n", status, headers or HEADERS.get(status), "application/json")


def refused(error: Refusal) -> Response:
    return json_response(error_body(error), error.status)


class KeyGuard:
    """Every path but /health needs the key, whether or not it has a route."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app, self.key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(key.strip(), self.key):
                message = "the API key is wrong or missing; send it as the header Authorization: Bearer KEY"
                answer = refused(Refusal(message, None, "invalid_api_key", 401))
        await answer(scope, receive, send)


async def read_json(request: Request, max_bytes: int) -> Any:
    too_large = Refusal(f"the body is over the limit of {max_bytes} bytes", None, "request_too_large", 413)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > max_bytes:  # a chunked body has no Content-Length
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(f"the body did not arrive within {BODY_SECONDS} seconds", status=408) from None
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body must be JSON: {error}") from None


class StalledClient(Exception):
    """The client has stopped reading, so not even an error can reach it."""


async def send_with_timeout(send: Send, message: Message) -> None:
    """`send` waits while the connection's buffer is full. The timeout is for each piece, as a reader may be slow."""
    body, pieces = message.get("body", b""), [message]
    if len(body) > PIECE:
        pieces = [{**message, "body": body[at : at + PIECE], "more_body": True} for at in range(0, len(body), PIECE)]
        pieces[-1]["more_body"] = message.get("more_body", False)
    try:
        for piece in pieces:
            async with asyncio.timeout(READ_SECONDS):
                await send(piece)
    except TimeoutError:
        raise StalledClient from None


async def unless_client_leaves(answer: Coroutine[Any, Any, T], receive: Receive) -> T | None:
    """Cancel the answer if the client disconnects. After the body, that is the only message left to receive."""
    work, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        return work.result() if work.done() else None
    finally:
        work.cancel()
        leaving.cancel()
