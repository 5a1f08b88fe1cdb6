"""A job, which is its flags and its prompts, and running its rows on a backend."""

from argparse import Namespace
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from nanobatch.checkpoint.identity import checkpoint_identity, file_digests
from nanobatch.jobs.inputs.openai_batch import answer_batch
from nanobatch.jobs.inputs.prompts import RULES, Prompts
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
    way: str = ""  # how the model runs, for the summary
    arithmetic: str = ""  # such as float32 or int16


Start = Callable[..., Backend]
Wanted = Callable[[int], bool]  # whether to run the row with this index


@dataclass
class Job:
    flags: Namespace
    rank: Rank
    prompts: Prompts
    defaults: Request
    arithmetic: str | None = None  # that it began in, if it is resumed
    # A new row may stand where an equal one once stood, and with the job's seed would repeat that one's sample.
    reseeded: set[int] = field(default_factory=set)
    other_seed: int = 0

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
    with progress(total, job.defaults.seed, job.quiet, backend.way) as tick, ExitStack() as stack:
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
            if request.index in job.reseeded and not request.own_seed:
                request = replace(request, seed=job.other_seed)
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
    # Several samples are drawn unless the temperature is given, even as its default.
    preset = ["temperature"] * (job.defaults.n > 1 and job.defaults.has_temperature and job.prompts.rules == RULES)
    return {
        "seed": flags.seed,  # if None, the journal gets the one that is drawn
        "model": checkpoint_identity(flags.model),  # a Hub name, or a folder's fingerprint
        "model_name": flags.model,  # for people, as a folder may move
        "revision": flags.revision,
        "adapter": flags.adapter and checkpoint_identity(flags.adapter),
        **files_of(flags),
        "dtype": flags.dtype,
        "quantize": flags.quantize,
        "arithmetic": None,  # known once the model is loaded
        "rules": job.prompts.rules,
        "date": (job.defaults.now or datetime.now()).isoformat(),  # for chat templates that print it
        "template": flags.template,  # its text, not its file's name
        "options": options,
        "preset": job.preset if job.prompts.batch else preset,
        "limit": flags.limit,
        "overwrite": flags.overwrite,
        "retry": flags.retry,
        "updates": False,
        "output_format": flags.output_format or format_of(flags.output_name),
    }


def files_of(flags: Namespace) -> Json:
    adapter_files = flags.adapter and file_digests(flags.adapter)
    return {"model_files": file_digests(flags.model, flags.revision), "adapter_files": adapter_files}
