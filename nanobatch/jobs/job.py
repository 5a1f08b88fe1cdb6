"""A job, which is its flags and its prompts, and running its rows on a backend."""

from argparse import Namespace
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from nanobatch.checkpoint.identity import checkpoint_identity
from nanobatch.jobs.inputs.openai_batch import answer_batch
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.journal.ranks import Rank
from nanobatch.jobs.messages import say
from nanobatch.jobs.outputs.output import format_of
from nanobatch.jobs.results import Json, result_fields
from nanobatch.jobs.row_flags import ROW_FLAGS
from nanobatch.jobs.terminal import show_results
from nanobatch.request.options import Request
from nanobatch.request.progress import progress
from nanobatch.request.result import Result
from nanobatch.request.spellings import in_our_words
from nanobatch.schema.python_types import is_python_type, json_schema_of

Stream = Callable[[Request], Generator[str, None, list[Result]]]


@dataclass
class Backend:
    tokenizer: Any
    run: Callable[[Iterable[Request]], Iterator[list[Result]]]  # reads lazily, and yields in order of completion
    stream: Stream | None = None  # yields text as it comes, and returns the results


Start = Callable[..., Backend]
Wanted = Callable[[int], bool]  # whether to run the row with this index


@dataclass
class Job:
    flags: Namespace
    rank: Rank
    prompts: Prompts
    defaults: Request

    @property
    def quiet(self) -> bool:
        return bool(self.flags.quiet) or self.rank.number > 0  # the ranks share one terminal

    @property
    def preset(self) -> list[str]:
        """The row options that flags have set. In a batch file the others have OpenAI's defaults."""
        return [in_our_words(key, value)[0] for key, value in self.flags.options.items() if key != "seed"]

    def note(self, message: str) -> None:
        if not self.quiet:
            say(message)


def run_requests(
    job: Job, backend: Backend, wanted: Wanted, requests: Iterable[Request]
) -> Generator[list[Result], None, None]:
    """Run them under a progress bar. Yields each one's results as it finishes."""
    total = sum(map(wanted, range(len(job.prompts.hashes))))
    with progress(total, job.defaults.seed, job.quiet) as tick, ExitStack() as stack:
        finished = backend.run(requests)
        if isinstance(finished, Generator):
            stack.callback(finished.close)
        for results in finished:
            tick(results)
            yield results


@dataclass
class Answer:
    index: int
    lines: list[Json]  # of output
    show: Callable[[], str] | None  # the same for a person at a terminal


def answers(job: Job, backend: Backend, wanted: Wanted) -> Generator[Answer, None, None]:
    """Run the wanted rows. Yields each as it finishes."""
    prompts, run = job.prompts, partial(run_requests, job, backend, wanted)
    if prompts.batch:
        records, rows = prompts.records(wanted), len(prompts.hashes)
        lines = answer_batch(records, rows, job.defaults, job.preset, run, job.flags.model, backend.tokenizer)
        with closing(lines):
            yield from (Answer(index, [line], None) for index, line in lines)
        return
    in_flight: dict[int, tuple[Request, Any]] = {}

    def requests() -> Iterator[Request]:
        for request, row in prompts.requests(job.defaults, wanted):
            in_flight[request.index] = request, row
            yield request

    with closing(run(requests())) as finished:
        for results in finished:
            request, row = in_flight.pop(results[0].index)
            fields = [result_fields(result, request, row) for result in results]
            yield Answer(request.index, fields, partial(show_results, results, request, row))


def settings_of(job: Job) -> Json:
    """What a journal records of its job."""
    flags = job.flags
    options = {name: getattr(job.defaults, name) for name in ROW_FLAGS if name != "seed"}
    if is_python_type(kind := job.defaults.json_schema):
        options["json_schema"] = {"class": flags.json_schema.rpartition(":")[2], "schema": json_schema_of(kind)}
    return {
        "seed": flags.seed,  # if None, the journal gets the one that is drawn
        "model": checkpoint_identity(flags.model),  # a Hub name, or a folder's fingerprint
        "model_name": flags.model,  # for people, as a folder may move
        "revision": flags.revision,
        "adapter": flags.adapter and checkpoint_identity(flags.adapter),
        "dtype": flags.dtype,
        "quantize": flags.quantize,
        "template": flags.template,  # its text, not its file's name
        "options": options,
        "preset": job.preset if job.prompts.batch else [],
        "limit": flags.limit,
        "overwrite": flags.overwrite,
        "retry": flags.retry,
        "output_format": flags.output_format or format_of(flags.output_name),
    }
