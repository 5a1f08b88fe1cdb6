"""What made an output: the header of its journals, which is kept as OUT.job.json once the job has finished.

Version 1 (tests/job_v1) adds `nanobatch`, the release, and in `retries` the same settings for each --retry.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from nanobatch import __version__
from nanobatch.jobs.results import Json, json_line
from nanobatch.request.options import OPTIONS

FORMAT, VERSION = "nanobatch job", 1
# These, the prompts and the row options tell one job from another.
SETTINGS = ("model", "revision", "adapter", "dtype", "quantize", "template")


def record_path(output: Path) -> Path:
    return output.with_name(output.name + ".job.json")


def read_record(output: Path) -> Json | None:
    """None for an output of an earlier release, which left no record."""
    path = record_path(output)
    if not path.exists():
        return None
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        record: Json = json.loads(path.read_bytes())
        is_sound = all(changes(run, run) == {} and run["seed"] >= 0 for run in runs_of(record))
        if (record["format"], record["version"]) == (FORMAT, VERSION) and is_sound:
            return record
    raise ValueError(f"{path} is damaged, or is from a newer nanobatch; upgrade, or remove it to skip its checks")


def runs_of(record: Json) -> list[Json]:
    """The settings of the job itself, and then of each --retry."""
    return [record, *record["retries"]]


def write_record(output: Path, header: Json, scratch: Path) -> None:
    """It is safe to do this twice, as a job that is killed just afterwards will."""
    run = {"nanobatch": __version__} | header
    run = {key: value for key, value in run.items() if key not in ("format", "version", "overwrite", "retry")}
    if not header.get("retry"):
        record: Json | None = {"format": FORMAT, "version": VERSION, **run, "retries": []}
    elif (record := read_record(output)) and record["retries"][-1:] != [run]:
        record["retries"].append(run)
    if record is not None:
        with scratch.open("w", encoding="utf-8") as file:
            file.write(json.dumps(record, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(record_path(output))


def changes(old: Json, new: Json) -> dict[str, str]:
    """What makes `new` another job than `old`: for each setting that differs, a few words on how."""
    found = {}
    pairs = {name: (old.get(name), new.get(name)) for name in SETTINGS}
    if old["prompts"] != new["prompts"] and old.get("limit") != new.get("limit"):
        pairs["limit"] = old.get("limit"), new.get("limit")
    elif old["prompts"] != new["prompts"]:
        found["prompts"] = f"the prompts have changed ({old['rows']} rows then, {new['rows']} now)"
    if new["seed"] is not None:
        pairs["seed"] = old["seed"], new["seed"]
    for name, value in new["options"].items():  # an option that is newer than the journal had its default
        pairs[name] = old["options"].get(name, OPTIONS[name].default if name in OPTIONS else None), value
    before, after = (set(header.get("preset", [])) for header in (old, new))
    for name in sorted(before ^ after):  # in a batch file, even a flag with its default value makes a difference
        pairs[name] = old["options"][name] if name in before else None, new["options"][name] if name in after else None
    for name, (then, now) in pairs.items():
        if json_line(then) != json_line(now):  # as text, because the order of a schema's keys matters
            then, now = ("not given" if value is None else f"{value!r:.80}" for value in (then, now))
            how = "has changed" if then == now else f"was {then} and is now {now}"
            found[name] = f"--{name.replace('_', '-')} {how}"
    return found
