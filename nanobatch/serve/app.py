"""OpenAI's routes over one Engine, as a FastAPI app. request/openai_*.py translate the bodies; this file runs them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from nanobatch.decode.scoring import scoring_row
from nanobatch.decode.task import Task
from nanobatch.engine.engine import Engine
from nanobatch.request.openai_bodies import CHAT, COMPLETIONS, Call, Json, Refusal, check_limits, read_body
from nanobatch.request.openai_replies import error_body, refuse_failed, reply_body
from nanobatch.request.options import Request
from nanobatch.request.reading import job_defaults, make_request
from nanobatch.request.result import Result
from nanobatch.serve.guards import (
    KeyGuard,
    StalledClient,
    json_response,
    read_json,
    refused,
    send_with_timeout,
    unless_client_leaves,
)
from nanobatch.serve.streams import Stream, send_events

MAX_BODY = 2**20  # bytes: about 250,000 tokens
MAX_QUEUE = 1024  # rows, running or waiting
ROUTES = f"This server has POST {CHAT}, POST {COMPLETIONS} and GET /v1/models; set your client to chat completions"


def make_app(
    engine: Engine, name: str, api_key: str | None = None, max_body: int = MAX_BODY, max_queue: int = MAX_QUEUE
) -> FastAPI:
    """`name` is what clients call the model."""
    app, service = FastAPI(openapi_url=None), Service(engine, name, max_body, max_queue)
    app.state.service = service
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "nanobatch"}
    card["max_model_len"] = engine.model.config.context_length
    for path in (CHAT, COMPLETIONS, "/"):
        app.add_route(path, service, methods=["POST"])  # type: ignore[arg-type]  # Starlette takes an ASGI app too

    @app.get("/health")
    async def health() -> Json:
        stats = engine.stats
        return {"status": "ok", "running": stats.running, "waiting": stats.waiting}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        service.check_name(asked)
        return card

    @app.exception_handler(Refusal)
    async def refuse(request: HttpRequest, error: Refusal) -> Response:
        return refused(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: HttpRequest, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}. {ROUTES}"
        return json_response(error_body(Refusal(message, status=error.status_code)), error.status_code, error.headers)

    if api_key is not None:
        app.add_middleware(KeyGuard, key=api_key)
    return app


class Service:
    """The routes that run the model. As a bare ASGI app, it holds a request's rows until its last byte is sent."""

    def __init__(self, engine: Engine, name: str, max_body: int, max_queue: int) -> None:
        self.engine, self.name, self.max_body, self.max_queue = engine, name, max_body, max_queue
        self.queued = 0  # rows

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(StalledClient):
            await self.respond(scope, receive, partial(send_with_timeout, send))

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        url = next((url for url in (CHAT, COMPLETIONS) if scope["path"].endswith(url)), None)
        try:
            body = await read_json(HttpRequest(scope, receive), self.max_body)
            answer = self.answer_row(body) if url is None else self.answer(read_body(url, body), send)
            response = await unless_client_leaves(answer, receive)
        except StalledClient:
            raise
        except Exception as error:
            refusal = as_refusal(error)
            response = refused(refusal) if url else json_response({"error": str(refusal)}, refusal.status)
        if response is not None:
            await response(scope, receive, send)

    async def answer(self, call: Call, send: Send) -> Response | None:
        """The reply; or None, once it has been streamed."""
        self.check_name(call.model)
        call.shares_cache = True
        rows = len(call.prompts) * rows_of(call.request(call.prompts[0], 0, job_defaults()))  # they share their options
        with self.room_for(rows):
            tasks = []
            for prompt in call.prompts:  # all are checked before any runs, and before a stream says 200
                tasks.append(task := await self.engine.astart(call.request(prompt, 0, job_defaults())))
                refuse_failed(call, task.results() if task.done else [])
                await asyncio.sleep(0)  # let other requests run during a long list
            call.warnings = list(dict.fromkeys(note for task in tasks for note in task.request.notes))
            scoring = [self.prompt_scorer(call, task) for task in tasks] if call.scores_prompt else []
            scored = [result for [result] in await self.run(scoring)]
            refuse_failed(call, scored)
            if call.stream:
                stream = Stream(call, self.name, self.engine, scored)
                await send_events(stream.chunks(tasks, lambda: self.queued), send, as_refusal)
                return None
            reply = partial(reply_body, call, await self.run(tasks), self.name, self.engine.tokenizer, scored)
        return json_response(reply() if call.logprobs is None else await asyncio.to_thread(reply))

    async def answer_row(self, prompt: Any) -> Response:
        """POST /: a row in, and its results out, in nanobatch's own format."""
        chat = self.engine.tokenizer.has_chat_template
        request = make_request(prompt, 0, job_defaults(chat=chat))
        check_limits(request)
        with self.room_for(rows_of(request)):
            results = await self.engine.agenerate(prompt, chat=chat)
        if results[0].error:
            raise Refusal(results[0].error)
        shown = [asdict(result) for result in results]
        for fields in shown:
            del fields["cached_tokens"]  # it would tell how far another client's prompt matches this one
        return json_response({"results": shown})

    async def run(self, tasks: list[Task]) -> list[list[Result]]:
        runs = [asyncio.ensure_future(self.engine.arun_task(task)) for task in tasks]
        try:
            return await asyncio.gather(*runs)
        finally:
            for run in runs:
                run.cancel()

    def prompt_scorer(self, call: Call, task: Task) -> Task:
        """For echo: the prompt's tokens, as a continuation of its first."""
        request, row = Request(logprobs=call.logprobs), task.rows[0]
        ids = list(row.tokens[: row.n_prompt])
        return Task(request, [scoring_row(request, self.engine.tokenizer, self.engine.model.config, ids[:1], ids[1:])])

    def check_name(self, asked: str | None) -> None:
        if asked not in (None, self.name):
            raise Refusal(
                f"this server has the model {self.name!r}, not {asked!r:.200}", "model", "model_not_found", 404
            )

    @contextmanager
    def room_for(self, rows: int) -> Iterator[None]:
        if rows > self.max_queue:
            raise Refusal(f"this request has {rows} rows, and the whole queue holds {self.max_queue}; split it up")
        if self.queued + rows > self.max_queue:
            raise Refusal(f"the queue of {self.max_queue} rows is full; try again", None, "rate_limit_exceeded", 429)
        self.queued += rows
        try:
            yield
        finally:
            self.queued -= rows


def rows_of(request: Request) -> int:
    ranked = request.choices if request.rank_choices else None
    return max(request.n, request.num_beams, len(ranked or []))


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    logging.getLogger("nanobatch").error("a request has failed", exc_info=error)
    return Refusal(f"the server failed on this request, with a {type(error).__name__}; see its log", status=500)
