"""OpenAI's batch files: each line is a request to its API, and is answered by a line that holds the response.

    in   {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}
    out  {"id": "batch_req_...", "custom_id": "a", "response": {"status_code": 200, "body": {...}}, "error": null}

The bodies are translated by the same code as the server's, in request/openai_*.py.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from nanobatch.jobs.inputs.files import Record
from nanobatch.jobs.results import Json, row_hash
from nanobatch.request.openai_bodies import Call, Refusal, read_body
from nanobatch.request.openai_replies import error_body, reply_body
from nanobatch.request.options import PROMPT_KEYS, Request
from nanobatch.request.result import Result
from nanobatch.tokenizer import Tokenizer


def is_batch_line(row: Any) -> bool:
    if not isinstance(row, dict) or any(row.get(key) is not None for key in PROMPT_KEYS):
        return False
    return isinstance(row.get("body"), dict) and ("custom_id" in row or "url" in row)


def call_of(record: Record, preset: Collection[str] = ()) -> Call:
    """What a line asks for, or a Refusal. `preset` names the options that flags have set."""
    line = record.data
    if record.error or not isinstance(line, dict):
        raise Refusal(record.error or f"a line must be a JSON object, not {line!r:.80}")
    if missing := [key for key in ("custom_id", "url", "body") if line.get(key) is None]:
        raise Refusal(f"a line of a batch file needs {missing[0]}", missing[0])
    if not isinstance(line["custom_id"], str | int):
        raise Refusal(f"custom_id must be a string, not {line['custom_id']!r:.80}", "custom_id")
    if str(line.get("method", "POST")).upper() != "POST":
        raise Refusal(f"method must be POST, not {line['method']!r:.80}", "method")
    call = read_body(line["url"], line["body"], preset)
    if call.stream:
        raise Refusal("a batch file cannot stream", "stream")
    if call.scores_prompt:
        raise Refusal("only the server scores a prompt; leave out echo or logprobs", "echo")
    return call


@dataclass
class BatchSurvey:
    """What a job's first pass learns of a batch file."""

    models: set[str] = field(default_factory=set)  # the first few that the bodies name
    lines: dict[int, int] = field(default_factory=dict)  # where each custom_id is, by its hash
    repeat: str | None = None

    def look_at(self, record: Record) -> None:
        call, name = call_of(record), record.data["custom_id"]
        if call.model and len(self.models) < 5:
            self.models.add(call.model)
        if (key := row_hash(name)) in self.lines:
            self.repeat = self.repeat or f"lines {self.lines[key]} and {record.line} have the custom_id {name!r:.80}"
        self.lines[key] = record.line

    def check(self) -> None:
        self.lines.clear()
        if self.repeat:
            raise ValueError(f"{self.repeat}; answers are found by it, so give each line its own")


@dataclass
class Pending:
    """A line whose prompts are running. It has several if the prompt of a completion is a list."""

    index: int
    record: Record
    call: Call | Refusal
    results: list[list[Result]]  # for each prompt; empty until it has finished


def answer_batch(
    records: Iterable[tuple[int, Record]],
    rows: int,
    defaults: Request,
    preset: Collection[str],
    run: Callable[[Iterable[Request]], Generator[list[Result], None, None]],
    model: str,
    tokenizer: Tokenizer,
) -> Generator[tuple[int, Json], None, None]:
    """Each record's index and its line of output, in order of completion. `rows` is the number of all records."""
    pending: dict[int, Pending] = {}

    def requests() -> Iterator[Request]:
        for index, record in records:
            try:
                call = call_of(record, preset)
            except Refusal as refusal:  # it runs as a row that has failed, to be counted and reported like one
                pending[index] = Pending(index, record, refusal, [[]])
                yield replace(defaults, index=index, place=record.place, error=f"{record.place}: {refusal}")
                continue
            pending[index] = Pending(index, record, call, [[] for _ in call.prompts])
            for place, prompt in enumerate(call.prompts):  # each needs an index of its own, for its random numbers
                yield call.request(prompt, index + place * rows, replace(defaults, place=record.place))

    with closing(run(requests())) as finished:
        for results in finished:
            place, index = divmod(results[0].index, rows)
            pending[index].results[place] = results
            if all(reversed(pending[index].results)):
                yield index, output_line(pending.pop(index), model, tokenizer)


def output_line(line: Pending, model: str, tokenizer: Tokenizer) -> Json:
    """Its id ends with the request's hash, by which --resume knows what it answers."""
    row, name = line.record.data, f"{line.index:08x}{row_hash(line.record.data):016x}"
    try:
        if isinstance(line.call, Refusal):
            raise line.call
        status, body, error = 200, reply_body(line.call, line.results, model, tokenizer), None
        body["id"] = f"{body['id'].partition('-')[0]}-{name}"
    except Refusal as refusal:  # some programs look at the status, and some at `error`
        status, body = refusal.status, error_body(refusal)
        error = {"code": refusal.code or "invalid_request", "message": f"{line.record.place}: {refusal}"}
    return {
        "id": f"batch_req_{name}",
        "custom_id": row.get("custom_id") if isinstance(row, dict) else None,
        "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
        "error": error,
    }
