"""The command: check everything that is quick to check, load the model, run the prompts, write the results.

This file knows nothing of models. It is handed `start`, which loads one and returns a Backend.
"""

import io
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from nanobatch.decode.constraints import check_schema
from nanobatch.decode.start import check_job
from nanobatch.jobs.flags import parse_flags
from nanobatch.jobs.inputs.formats import Reading
from nanobatch.jobs.inputs.prompts import RULES, open_prompts
from nanobatch.jobs.job import Backend, Job, Start, Stream, answers
from nanobatch.jobs.journal.journal import rules_of
from nanobatch.jobs.journal.ranks import own_rank
from nanobatch.jobs.messages import advice, exit_status, printable, say
from nanobatch.jobs.results import has_failed, json_line
from nanobatch.jobs.row_flags import check_choices
from nanobatch.jobs.terminal import show_prompt, show_remarks, write
from nanobatch.jobs.to_file import run_to_file
from nanobatch.request.progress import Stats
from nanobatch.request.reading import job_defaults
from nanobatch.request.spellings import OPTION_KEYS
from nanobatch.request.template import wrapping
from nanobatch.schema import from_gbnf, from_regex, from_schema

COMPILERS: dict[str, Callable[[Any], object]] = {"regex": from_regex, "json_schema": from_schema, "grammar": from_gbnf}
LOAD_FLAGS = ("device", "dtype", "quantize", "plain", "batch_size", "max_memory")


def run_command(argv: Sequence[str] | None, start: Start) -> int:
    """Returns the exit status."""
    return exit_status(lambda: 1 if run_job(parse_flags(argv), start) else 0)


def run_job(flags: Namespace, start: Start) -> int:
    """Returns how many results failed."""
    rules, rank = rules_of(flags.output) if flags.resume or flags.retry else RULES, own_rank()
    defaults = replace(job_defaults(**flags.options), journal_version=max(rules, 1))
    flags.saves = flags.save is not None  # then every rank runs in floats
    if rank.number > 0:
        flags.save = None  # one copy is enough
    if flags.prompts is None and flags.prompt is None:
        save_alone(flags, start)
        return 0
    if rank.of > 1 and (flags.output is None or flags.prompts == "-"):
        raise ValueError("several ranks cannot share stdin or stdout; give them a file in --prompts and in --output")
    if defaults.constraint in COMPILERS:  # report a bad constraint before the model loads
        COMPILERS[defaults.constraint](getattr(defaults, defaults.constraint))
    if rules == RULES:
        check_choices(defaults.choices or [])
        check_schema(defaults.json_schema)
    reading = Reading(flags.format, flags.template, flags.sheet, flags.encoding, flags.no_header, flags.limit)
    with open_prompts(flags.prompts, flags.prompt, reading, rules) as prompts:
        if defaults.rank_choices and not defaults.choices and "choices" not in prompts.keys and not prompts.batch:
            raise ValueError("--rank-choices has nothing to rank; add --choices A B C")
        if prompts.batch and defaults.logprobs is not None:
            raise ValueError("in a batch file, each body asks for its own logprobs; leave out --logprobs")
        job = Job(flags, rank, prompts, defaults)
        failures = run_to_file(job, lambda: load_backend(job, start)) if flags.output else run_to_stdout(job, start)
    save_alone(flags, start)  # the output may have been complete, and the model never loaded
    return failures


def load_model(flags: Namespace, start: Start, **overrides: Any) -> Backend:
    """With --save, it is also written to that folder, once."""
    settings = {name: getattr(flags, name) for name in LOAD_FLAGS}
    given = {"revision": flags.revision, "adapter": flags.adapter, "quiet": flags.quiet or None}
    given |= {} if flags.save is None else {"save_to": flags.save, "overwrite": flags.overwrite}
    settings |= {name: value for name, value in given.items() if value is not None}
    backend = start(flags.model, **settings | overrides)
    if flags.save is not None and not flags.quiet:
        say(f"saved the model to {flags.save}; --model {flags.save} loads it")
    flags.save = None
    return backend


def save_alone(flags: Namespace, start: Start) -> None:
    if flags.save is not None:
        load_model(flags, start, plain=True, max_memory=None)  # nothing runs, so no engine is built


def load_backend(job: Job, start: Start) -> Backend:
    """Load the model, settle what depends on it, and say how the rows are understood."""
    flags, prompts = job.flags, job.prompts
    quantize = flags.quantize
    if not (quantize or flags.dtype):  # a job goes on as it began
        quantize = {None: None if flags.saves else "auto", "int16": "int16"}.get(job.arithmetic)
    backend = load_model(flags, start, quantize=quantize)
    check_job(job.defaults, backend.tokenizer)

    if backend.tokenizer.has_chat_template and job.defaults.chat is None and job.defaults.system is None:
        chat, what, why = True, "prompts are", ""
        if flags.template is not None:
            is_new = prompts.rules == RULES
            chat, why = wrapping(flags.template, backend.tokenizer) if is_new else (False, "the job began so")
            what, why = "--template is", f", as {why}"
        job.defaults = replace(job.defaults, chat=chat)
        if not chat:
            job.note(f"{what} sent as raw text{why}; --chat wraps it in the model's chat template")
        elif "prompt" in prompts.keys:
            job.note(f"{what} wrapped in the model's chat template{why}; --no-chat sends raw text")
    if options := sorted(prompts.keys & OPTION_KEYS):
        job.note(f"rows set these options: {', '.join(options)} (under --template they would be data)")
    if {"conversations", "messages"} <= prompts.keys:
        job.note("where one of the conversations ends with an answer, that is left out for the model to write")
    if prompts.batch and (others := sorted(prompts.batch.models - {flags.model})) and job.rank.number == 0:
        warnings.warn(f"the requests name {', '.join(others):.200}, but --model {flags.model} answers", stacklevel=1)
    return backend


def run_to_stdout(job: Job, start: Start) -> int:
    backend = load_backend(job, start)
    terminal = sys.stdout.isatty()
    for_people = terminal and job.flags.output_format is None
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal has its own encoding, but a file is UTF-8 anywhere
        sys.stdout.reconfigure(encoding=None if terminal else "utf-8", errors="replace")
    one_text = job.defaults.n == job.defaults.num_beams == 1 and not job.defaults.rank_choices
    if for_people and backend.stream and one_text and len(job.flags.prompt or []) == 1:
        return stream_answer(job, backend.stream, backend.way)

    early: dict[int, str] = {}  # finished before a row that comes ahead of them
    next_index, failures = 0, 0
    resumable = advice("only a job with --output FILE can be resumed")
    with resumable, closing(answers(job, backend, lambda index: True)) as finished:
        for answer in finished:
            failures += sum(map(has_failed, answer.lines))
            early[answer.index] = answer.show() if for_people and answer.show else "".join(map(json_line, answer.lines))
            while next_index in early:
                write(early.pop(next_index))
                next_index += 1
    return failures


def stream_answer(job: Job, stream: Stream, way: str) -> int:
    [(request, row)] = job.prompts.requests(job.defaults, lambda index: True)
    write(show_prompt(request, row) + "\n")
    stats, began = Stats(), time.perf_counter()
    try:
        with closing(stream(request)) as pieces:
            while True:
                write(printable(next(pieces)))
    except StopIteration as end:
        write(show_remarks(end.value[0], request))
        stats.count(end.value)
    except ValueError as error:
        say(f"error: {error}")
        return 1
    finally:
        write("\n")
    job.note(f"{replace(stats, seconds=time.perf_counter() - began, seed=request.seed)}, {way}")
    return 0
