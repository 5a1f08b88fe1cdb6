"""A reply as server-sent events: after a step, a chunk for what each row has added to its text."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace

from starlette.types import Send

from nanobatch.decode.row import Row
from nanobatch.decode.task import Task
from nanobatch.engine.engine import Engine
from nanobatch.request.openai_bodies import Call, Json, Refusal
from nanobatch.request.openai_replies import (
    Decoded,
    chat_logprobs,
    completion,
    ending,
    error_body,
    heading,
    refuse_failed,
    tool_calls,
    usage,
)
from nanobatch.request.result import Result
from nanobatch.serve.guards import StalledClient

# A chunk costs more than a token of a full batch does, on the same cores. So a row alone sends every token, and
# each other row in the server adds this many seconds between its chunks.
PAUSE = 0.002


@dataclass
class Sent:
    """How much of one choice the client has."""

    decoded: Decoded
    begun: bool = False
    text: int = 0
    reasoning: int = 0
    logprobs: int = 0


class Stream:
    def __init__(self, call: Call, model: str, engine: Engine, scored: list[Result]) -> None:
        self.call, self.engine, self.scored = call, engine, scored
        self.heading = heading(call, model) | ({"usage": None} if call.include_usage else {})
        self.sent: dict[int, Sent] = defaultdict(lambda: Sent(Decoded(call, engine.tokenizer)))

    async def chunks(self, tasks: list[Task], load: Callable[[], int]) -> AsyncGenerator[list[Json], None]:
        """Run the tasks, and give the chunks that are ready together. `load` counts the server's rows."""
        loop = asyncio.get_running_loop()
        news: asyncio.Queue[tuple[int, list[Result] | None]] = asyncio.Queue()  # a task's rows so far; None at its end
        unread: set[int] = set()  # tasks with an update queued. One each at most, so a slow client costs no memory

        def start(place: int, task: Task) -> asyncio.Future[list[Result]]:
            due = 0.0

            def watch() -> None:  # on the engine's thread
                nonlocal due
                if place in unread or time.monotonic() < due:
                    return
                if begun := [so_far(row) for row in task.rows if row.n_new]:
                    unread.add(place)
                    due = time.monotonic() + PAUSE * (load() - 1)
                    loop.call_soon_threadsafe(news.put_nowait, (place, begun))

            grows = task.streamed is not None and not self.call.must_call
            run = asyncio.ensure_future(self.engine.arun_task(task, watch if grows else None))
            run.add_done_callback(lambda _: news.put_nowait((place, None)))
            return run

        runs = [start(place, task) for place, task in enumerate(tasks)]
        try:
            if self.call.chat:  # OpenAI's client files choices in the order in which they begin, whatever their index
                role = {"role": "assistant", "content": None if self.call.must_call else ""}
                yield [self.chunk(index, {"delta": role}) for index in range(tasks[0].request.n)]
            left = len(runs)
            while left:
                place, results = await news.get()
                unread.discard(place)
                if results is None:
                    results, left = runs[place].result(), left - 1
                    refuse_failed(self.call, results)
                first = place * tasks[place].request.n
                yield [chunk for result in results for chunk in self.unsent(place, first + result.sample, result)]
            if self.call.include_usage:
                yield [self.heading | {"choices": [], "usage": usage(self.call, [run.result() for run in runs])}]
        finally:
            for run in runs:
                run.cancel()

    def chunk(self, index: int, fields: Json) -> Json:
        return self.heading | {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | fields]}

    def unsent(self, place: int, index: int, result: Result) -> Iterator[Json]:
        """Chunks for the part of the result that has not been sent yet."""
        call, sent = self.call, self.sent[index]
        text, thought = (result.text or "")[sent.text :], (result.reasoning or "")[sent.reasoning :]
        if not (text or thought or result.finish_reason):
            return
        if call.chat:
            calls = [{"index": i} | one for i, one in enumerate(tool_calls(call, result))]
            delta = {"reasoning": thought, "content": not call.must_call and text, "tool_calls": calls}
            delta = {key: value for key, value in delta.items() if value}
            logprobs = chat_logprobs(call, result, sent.decoded, sent.logprobs)
            count = len(logprobs["content"]) if logprobs else 0
            if delta or count:
                yield self.chunk(index, {"delta": delta, "logprobs": logprobs})
        else:
            new = replace(result, text=text, reasoning=thought or None)
            fields = completion(call, place, new, sent.decoded, self.scored, not sent.begun, sent.logprobs)
            yield self.chunk(index, fields)
            count = len(result.logprobs or []) - sent.logprobs
        sent.begun = True
        sent.text += len(text)
        sent.reasoning += len(thought)
        sent.logprobs += count
        if result.finish_reason:
            nothing: Json = {"delta": {}} if call.chat else {"text": ""}
            yield self.chunk(index, nothing | ending(call, result))


def so_far(row: Row) -> Result:
    """A partial result: the text that no later token can change, and no finish reason."""
    result = Result(row.index, row.sample, row.settled_text(), "", reasoning=row.settled_reasoning())
    if row.request.logprobs is not None:
        result.prompt_ids, result.token_ids = row.tokens[: row.n_prompt], row.tokens[row.n_prompt :]
        result.logprobs, result.top_logprobs = list(row.logprobs or []), list(row.top_logprobs)
    return result


async def send_events(
    chunks: AsyncGenerator[list[Json], None], send: Send, as_refusal: Callable[[Exception], Refusal]
) -> None:
    """The status has gone out by the time that a row can fail, so its error is the last event."""
    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    last = b"data: [DONE]\n\n"
    try:
        async with aclosing(chunks):
            async for ready in chunks:
                if ready:
                    await send({"type": "http.response.body", "body": events(ready), "more_body": True})
    except StalledClient:
        raise
    except Exception as error:
        last = events([error_body(as_refusal(error))])
    await send({"type": "http.response.body", "body": last})


def events(bodies: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies).encode()
