"""A job with --output: starting it, or going on with --resume or --retry, perhaps after its rows have changed."""

import warnings
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import datetime

from nanobatch.jobs.job import Backend, Job, answers, files_of, settings_of
from nanobatch.jobs.journal.journal import Entries, Journal, open_journal, read_header
from nanobatch.jobs.journal.ranks import leave
from nanobatch.jobs.journal.record import changes, inherited, most_rows, read_record, runs_of
from nanobatch.jobs.matching import NONE
from nanobatch.jobs.messages import advice, say
from nanobatch.jobs.outputs.finished import FAILED, Finished, stamp_of
from nanobatch.jobs.outputs.joining import Joined
from nanobatch.jobs.outputs.output import Writer, publish, warn_of_name, writer_of
from nanobatch.jobs.results import Json, has_failed, row_hash
from nanobatch.request.options import CONSTRAINTS

# Under another one of these, the new results would not answer the same question as those that are kept.
FIXED_IN_A_RETRY = ("template", "n", "model", "revision", "adapter")
USUAL_IN_A_RETRY = ("max_new_tokens", "max_prompt_tokens", "max_reasoning_tokens", "seed")


def run_to_file(job: Job, load: Callable[[], Backend]) -> int:
    """Returns how many results in the output failed."""
    flags, output, goes_on = job.flags, job.flags.output, job.flags.resume or job.flags.retry
    with open_journal(output, job.rank, job.prompts, settings_of(job), goes_on) as journal:
        header = journal.header
        if header["retry"] and not output.exists():  # by the flag, or by the journal that --resume has found
            raise FileNotFoundError(f"--retry needs the output of a finished job, but there is no {output}")
        is_finished = goes_on and output.exists() and not journal.paths()
        header["updates"] = output.exists() and (is_finished or header["updates"] or header["retry"])
        record = read_record(output) if header["updates"] else None
        if is_finished:
            header |= inherited(matching_run(record, header, job)) if record else {"arithmetic": "floats"}

        old = open_finished(job, journal, record)
        wanted = rows_wanted(journal, old)
        if is_finished and old and is_complete(job, old, record, header, wanted):
            return old.reasons.count(FAILED)
        if record and header["retry"]:
            check_retry(job, record, header)
        entries = journal.entries(wanted)
        to_run = bytearray(want and place == NONE for want, place in zip(wanted, entries.places, strict=True))
        if old or journal.paths():
            gone = count_gone(job, journal, record, old, entries)
            job.note(f"{flags.output_name}: {to_run.count(0)} kept, {sum(to_run)} to run, {gone} gone")

        kind = flags.output_format or (old.kind if old else header["output_format"])
        if flags.output_format is None and not old:
            warn_of_name(flags.output_name, kind)
        write = writer_of(kind, job.prompts)
        again = " with --resume in place of --overwrite" if flags.overwrite else " with --resume"
        saved = f"finished rows are saved: run the same command{'' if flags.retry else again} to go on"
        with advice(saved) if len(entries.results) else nullcontext():
            backend = load_checked(job, journal, record, load) if any(to_run) else None
            file = journal.begin(job.defaults.seed)
        with advice(saved):
            if backend:
                job.reseeded = old.copies(most_rows(record)) if old and record else set()
                run_rows(job, journal, backend, to_run)
            # Only the last rank may report failures: at the first exit status other than 0, torchrun stops the rest.
            return finish(job, journal, record, old, write) if leave(file) else 0


def open_finished(job: Job, journal: Journal, record: Json | None) -> Finished | None:
    if not journal.header["updates"]:
        return None
    old = Finished(journal.output, job.prompts, job.defaults, record, journal.files)
    may_outgrow = old.kind == "xlsx" and journal.paths()  # new results that Excel cannot hold
    if (asked := job.flags.output_format) not in (None, old.kind, "csv" if may_outgrow else None):
        raise FileExistsError(f"{old.path} holds {old.kind}, not {asked}; use --overwrite to write it anew")
    return old


def rows_wanted(journal: Journal, old: Finished | None) -> bytearray:
    """1 for each row whose results are to come from the journals."""
    return old.to_run(journal.header["retry"]) if old else bytearray([1]) * journal.header["rows"]


def load_checked(job: Job, journal: Journal, record: Json | None, load: Callable[[], Backend]) -> Backend:
    """Load the model, and settle what the job notes of it."""
    header = journal.header
    job.arithmetic = header["arithmetic"]
    backend = load()
    if header["model_files"] is None:  # it has only now been downloaded
        header |= files_of(job.flags)
        for path in journal.paths():
            journal.adopt(path)
        if record:
            matching_run(record, header, job)
    header["arithmetic"] = backend.arithmetic
    return backend


def run_rows(job: Job, journal: Journal, backend: Backend, to_run: bytearray) -> None:
    header = journal.header
    job.defaults = replace(job.defaults, seed=header["seed"], now=datetime.fromisoformat(header["date"]))
    job.other_seed = row_hash([header["seed"], header["prompts"]]) % 2**32

    def is_mine(index: int) -> bool:
        return index % job.rank.of == job.rank.number and bool(to_run[index])

    with closing(answers(job, backend, is_mine)) as finished:
        for answer in finished:
            journal.append(answer.index, answer.lines)


def finish(job: Job, journal: Journal, record: Json | None, old: Finished | None, write: Writer) -> int:
    if old and stamp_of(old.path) != old.stamp:  # a reader has worked on it while the rows ran
        old = open_finished(job, journal, record)
    wanted = rows_wanted(journal, old)
    entries = journal.entries(wanted)
    if any(want and place == NONE for want, place in zip(wanted, entries.places, strict=True)):
        raise OSError(f"some results are missing from the journals in {journal.folder}")
    joined = Joined(job.prompts, entries, wanted, old)
    failures = joined.failures()
    publish(journal, joined, write)
    if not job.flags.quiet:
        say(f"wrote the results of {len(wanted)} prompts to {job.flags.output_name}, with {failures} failed")
    return failures


# ------------------------------------------------------------------------------------------- is it still the same job?


def matching_run(record: Json, header: Json, job: Job) -> Json:
    """The run that this one goes on from. Under --resume, the flags must be the job's or one of its retries'."""
    if header["retry"]:
        run, cure = runs_of(record)[-1], "--retry cannot change that"
        differences = [how for name, how in changes(record, header).items() if name in FIXED_IN_A_RETRY]
    else:
        run, cure = min(runs_of(record), key=lambda run: len(changes(run, header))), "undo that, or use --overwrite"
        differences = list(changes(run, header).values())
    if differences:
        raise ValueError(f"{job.flags.output} is from another job: {'; '.join(differences)}; {cure}")
    # Without a --seed, a row that was cut goes on as it began.
    return record | {"seed": run["seed"] if header["seed"] is None else header["seed"]}


def is_complete(job: Job, old: Finished, record: Json | None, header: Json, wanted: bytearray) -> bool:
    """Then the output is left alone, however a reader has sorted it."""
    if not record and not header["retry"] and (any(wanted) or old.gone):
        fault = f"{old.path} is not the whole answer to these prompts, and no .job.json says what made it"
        raise FileExistsError(f"{fault}; --retry runs the missing rows under the flags now given, --overwrite all")
    if any(wanted) or (record and record["prompts"] != header["prompts"]):
        return False
    failed = f"with {old.reasons.count(FAILED)} failed; --retry runs failed and cut rows again, --overwrite all"
    job.note(f"{old.path} is complete, {'and has no row that failed or was cut' if header['retry'] else failed}")
    return True


def check_retry(job: Job, record: Json, header: Json) -> None:
    """A retry may change a flag, but one that is merely left out has probably been forgotten."""
    differences = changes(record, header)
    given = {*job.preset, *(name for name in ("dtype", "quantize") if header[name])}
    given |= set(CONSTRAINTS if job.defaults.constraint else ())  # one replaces another
    is_shorter = job.defaults.max_new_tokens < record["options"]["max_new_tokens"]
    usual = set(USUAL_IN_A_RETRY) - ({"max_new_tokens"} if is_shorter else set())
    if forgotten := [how for name, how in differences.items() if name not in given | usual]:
        raise ValueError(f"--retry needs the job's flags: {'; '.join(forgotten)}; give the whole command again")
    if not differences and record["prompts"] == header["prompts"]:
        job.note("the flags are the job's own, so the rows may end as before; try a larger --max-new-tokens")
    if unusual := [how for name, how in differences.items() if name not in usual]:
        warnings.warn(f"the new rows will not be like the others: {'; '.join(unusual)}", stacklevel=1)


def count_gone(job: Job, journal: Journal, record: Json | None, old: Finished | None, entries: Entries) -> int:
    """How many rows have gone, whose results will be kept in a copy. The two slips that drop many are refused."""
    lost = sum(not has_failed(entries.results[place][0]) for place in entries.gone)
    lost += sum(old.reasons[place] != FAILED for place in old.gone) if old else 0
    kept = len(entries.results) - len(entries.gone) + (len(old.results) - len(old.gone) if old else 0)
    earlier = [*map(read_header, journal.paths()), *([record] if record else [])]
    if lost and not kept:
        fault = f"none of the results for {journal.output} belongs to a row of {job.prompts.source.name}"
        raise ValueError(f"{fault}; give the job's own --prompts, or another --output")
    if lost and job.flags.limit and any(run["rows"] > job.flags.limit for run in earlier):
        raise ValueError(f"--limit {job.flags.limit} would drop {lost} results of {journal.output}; leave it out")
    return len(entries.gone) + (sum(old.is_first[place] for place in old.gone) if old else 0)
