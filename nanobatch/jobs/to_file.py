"""A job with --output: starting it, resuming it, or retrying its rows that failed or were cut."""

import warnings
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace

from nanobatch.jobs.job import Backend, Job, answers, settings_of
from nanobatch.jobs.journal.journal import DATA_IN_FIRST_RELEASE, Journal, open_journal
from nanobatch.jobs.journal.record import changes, read_record, runs_of
from nanobatch.jobs.messages import advice, say
from nanobatch.jobs.outputs.finished import Finished
from nanobatch.jobs.outputs.output import Convert, converter, retry_converter, warn_of_name

# Under another one of these, the new results would not answer the same question as those that are kept.
FIXED_IN_A_RETRY = ("prompts", "limit", "template", "n", "model", "revision", "adapter")
USUAL_IN_A_RETRY = ("max_new_tokens", "max_prompt_tokens", "max_reasoning_tokens", "seed")


def run_to_file(job: Job, load: Callable[[], Backend]) -> int:
    """Returns how many results in the output failed."""
    flags, prompts = job.flags, job.prompts
    with open_journal(flags.output, job.rank, prompts.hashes, settings_of(job), flags.resume or flags.retry) as journal:
        if journal.header.get("retry"):  # by the flag, or by the journal that --resume has found
            return retry(job, journal, load)
        if flags.resume and not journal.paths() and flags.output.exists():
            return check_finished(job, journal)
        kind = flags.output_format or journal.header.get("output_format", "jsonl")
        if flags.output_format is None:
            warn_of_name(flags.output_name, kind)
        convert = converter(kind, prompts)
        if journal.is_from_first_release:  # the rows that are left are read as the first ones were
            prompts.as_data = DATA_IN_FIRST_RELEASE
        if flags.resume:
            job.note(f"resuming with {sum(journal.done)} of {len(prompts.hashes)} prompts done")
        failures = run_rows(job, journal, load, convert)
    # Only the last rank may report failures: at the first exit status other than 0, torchrun stops the rest.
    if failures is not None and not flags.quiet:
        say(f"wrote the results of {len(prompts.hashes)} prompts to {flags.output}, with {failures} failed")
    return failures or 0


def run_rows(job: Job, journal: Journal, load: Callable[[], Backend], convert: Convert | None) -> int | None:
    """Run this rank's rows. The last rank writes the output, and returns how many of the journals' results failed."""
    again = " with --resume in place of --overwrite" if job.flags.overwrite else " with --resume"
    saved = f"finished rows are saved: run the same command{'' if job.flags.retry else again} to go on"
    with advice(saved) if any(journal.done) else nullcontext():
        backend = load()
        job.defaults = replace(job.defaults, seed=journal.begin(job.defaults.seed))
    with advice(saved):
        with closing(answers(job, backend, journal.is_mine)) as finished:
            for answer in finished:
                journal.append(answer.index, answer.lines)
        return journal.finish(convert)


def open_finished(job: Job) -> Finished:
    old, wanted = Finished(job.flags.output, job.prompts, job.defaults), job.flags.output_format
    if wanted not in (None, old.kind):
        raise FileExistsError(f"{old.path} holds {old.kind}, not {wanted}; use --overwrite to write it anew")
    return old


def check_finished(job: Job, journal: Journal) -> int:
    """--resume with nothing left to do. The flags must be those of the job, or of one of its retries."""
    output = job.flags.output
    if record := read_record(output):
        differences = min((changes(run, journal.header) for run in runs_of(record)), key=len)
        if differences:
            how = "; ".join(differences.values())
            raise ValueError(f"{output} is from another job: {how}; undo that, or use --overwrite")
    failed = open_finished(job).failures()
    job.note(f"{output} is complete, with {failed} failed; --retry runs failed and cut rows again, --overwrite all")
    return failed


def retry(job: Job, journal: Journal, load: Callable[[], Backend]) -> int:
    output = job.flags.output
    if not output.exists():
        raise FileNotFoundError(f"--retry needs the output of a finished job, but there is no {output}")
    record = read_record(output)
    if record and journal.header["seed"] is None:  # so a row that was cut goes on as it began
        journal.header["seed"] = runs_of(record)[-1]["seed"]
    differences = changes(record, journal.header) if record else {}
    if fixed := [how for name, how in differences.items() if name in FIXED_IN_A_RETRY]:
        raise ValueError(f"{output} is from another job: {'; '.join(fixed)}; --retry cannot change that")

    old = open_finished(job)
    journal.header["output_format"] = old.kind
    journal.wanted = bytearray(set(saved.reasons) != {"stop"} for saved in old.read())
    if not any(journal.wanted) and not journal.paths():
        job.note(f"{output} has no row that failed or was cut")
        return 0
    job.note(f"retrying {sum(journal.wanted)} of {len(journal.wanted)} prompts")
    if record and not differences:
        job.note("the flags are the job's own, so the rows may end as before; try a larger --max-new-tokens")
    if unusual := [how for name, how in differences.items() if name not in USUAL_IN_A_RETRY]:  # a forgotten flag?
        warnings.warn(f"the new rows will not be like the others: {'; '.join(unusual)}", stacklevel=1)
    if run_rows(job, journal, load, retry_converter(old, journal.wanted)) is None:
        return 0
    failures = old.failures()  # of the new file, by now
    if not job.flags.quiet:
        say(f"wrote the new results to {output}, which now has {failures} failed")
    return failures
