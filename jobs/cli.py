"""The command: check everything that is quick to check, load the model, run the prompts, write the results.

This file knows nothing of models. It is handed `start`, which loads one and returns a Backend.
"""

import io
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

from jobs.flags import parse_flags
from jobs.inputs.prompts import open_prompts
from jobs.job import Backend, Job, Start, Stream, answers, settings_of
from jobs.journal.journal import open_journal
from jobs.journal.ranks import own_rank
from jobs.messages import advice, exit_status, printable, say
from jobs.outputs.finished import check_finished
from jobs.outputs.output import table_writer, warn_of_name
from jobs.results import has_failed, json_line
from jobs.terminal import show_prompt, show_remarks, write
from report import Stats
from request import LATER_KEYS, job_defaults
from schema import from_gbnf, from_regex, from_schema
from task import check_job

COMPILERS: dict[str, Callable[[Any], object]] = {"regex": from_regex, "json_schema": from_schema, "grammar": from_gbnf}
LOAD_FLAGS = ("device", "dtype", "quantize", "plain", "batch_size", "max_memory")


def run_command(argv: Sequence[str] | None, start: Start) -> int:
    """Returns the exit status."""
    return exit_status(lambda: 1 if run_job(parse_flags(argv), start) else 0)


def run_job(flags: Namespace, start: Start) -> int:
    """Returns how many results failed."""
    defaults, rank = job_defaults(**flags.options), own_rank()
    if rank.of > 1 and (flags.output is None or flags.prompts == "-"):
        raise ValueError("several ranks cannot share stdin or stdout; give them a file in --prompts and in --output")
    if defaults.constraint in COMPILERS:  # a slip in it should not cost the wait for a large model
        COMPILERS[defaults.constraint](getattr(defaults, defaults.constraint))
    with open_prompts(flags.prompts, flags.prompt, flags.format, flags.template, flags.sheet, flags.limit) as prompts:
        if defaults.rank_choices and not defaults.choices and "choices" not in prompts.keys and not prompts.batch:
            raise ValueError("--rank-choices has nothing to rank; add --choices A B C")
        if prompts.batch and defaults.logprobs is not None:
            raise ValueError("in a batch file, each body asks for its own logprobs; leave out --logprobs")
        job = Job(flags, rank, prompts, defaults)
        return run_to_file(job, start) if flags.output else run_to_stdout(job, start)


def load_backend(job: Job, start: Start) -> Backend:
    """Say how the rows are understood, load the model, and settle what depends on it."""
    flags, prompts = job.flags, job.prompts
    if prompts.options:
        job.note(f"rows set these options: {', '.join(prompts.options)} (under --template they would be data)")
    if {"conversations", "messages"} <= prompts.keys:
        job.note("where one of the conversations ends with an answer, that is left out for the model to write")
    if prompts.batch and (others := sorted(prompts.batch.models - {flags.model})) and job.rank.number == 0:
        warnings.warn(f"the requests name {', '.join(others):.200}, but --model {flags.model} answers", stacklevel=1)

    settings = {name: getattr(flags, name) for name in LOAD_FLAGS}
    settings |= {name: getattr(flags, name) for name in ("revision", "adapter") if getattr(flags, name) is not None}
    backend = start(flags.model, **settings)
    check_job(job.defaults, backend.tokenizer)
    if backend.tokenizer.has_chat_template and job.defaults.chat is None and job.defaults.system is None:
        job.defaults = replace(job.defaults, chat=flags.template is None)
        if not job.defaults.chat:
            job.note("--template is sent as raw text; --chat wraps it in the model's chat template")
        elif "prompt" in prompts.keys:
            job.note("prompts are wrapped in the model's chat template; --no-chat sends them as raw text")
    return backend


def run_to_file(job: Job, start: Start) -> int:
    flags, prompts, rows = job.flags, job.prompts, len(job.prompts.hashes)
    with open_journal(flags.output, job.rank, prompts.hashes, settings_of(job), flags.resume) as journal:
        if flags.resume and not journal.paths() and flags.output.exists():
            failed = check_finished(flags.output, flags.output_format, prompts, job.defaults)
            job.note(f"{flags.output} is complete, with {failed} failed; to run it with other options, use --overwrite")
            return failed
        kind = flags.output_format or journal.header.get("output_format", "jsonl")
        if flags.output_format is None:
            warn_of_name(flags.output_name, kind)
        tabulate = table_writer(kind, prompts)
        if journal.is_from_first_release:  # the rows that are left are read as the first ones were
            prompts.as_data = LATER_KEYS
        if flags.resume:
            job.note(f"resuming with {sum(journal.done)} of {rows} prompts done")
        again = "--resume in place of --overwrite" if flags.overwrite else "--resume"
        saved = f"finished rows are saved: run the same command with {again} to go on"
        with advice(saved) if any(journal.done) else nullcontext():
            backend = load_backend(job, start)
            job.defaults = replace(job.defaults, seed=journal.begin(job.defaults.seed))
        with advice(saved):
            with closing(answers(job, backend, journal.is_mine)) as finished:
                for answer in finished:
                    journal.append(answer.index, answer.lines)
            failures = journal.finish(tabulate)
    # Only the last rank may report failures: at the first exit status other than 0, torchrun stops the rest.
    if failures is not None and not flags.quiet:
        say(f"wrote the results of {rows} prompts to {flags.output}, with {failures} failed")
    return failures or 0


def run_to_stdout(job: Job, start: Start) -> int:
    backend = load_backend(job, start)
    terminal = sys.stdout.isatty()
    for_people = terminal and job.flags.output_format is None
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal has its own encoding, but a file is UTF-8 anywhere
        sys.stdout.reconfigure(encoding=None if terminal else "utf-8", errors="replace")
    one_text = job.defaults.n == job.defaults.num_beams == 1 and not job.defaults.rank_choices
    if for_people and backend.stream and one_text and len(job.flags.prompt or []) == 1:
        return stream_answer(job, backend.stream)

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


def stream_answer(job: Job, stream: Stream) -> int:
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
    job.note(str(replace(stats, seconds=time.perf_counter() - began, seed=request.seed)))
    return 0
