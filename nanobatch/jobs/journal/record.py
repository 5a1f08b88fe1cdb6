"""What made an output: the header of its journals, which is kept as OUT.job.json once the job has finished.

Version 1 (tests/data/job_v*) adds `nanobatch`, the release, and in `retries` the same settings for each --retry.
In version 2, `rows` and `prompts` are the latest run's, `most_rows` is the most that any run had, and `columns` says
which of a table's columns are `inputs` and which hold `results`. Any others are a reader's.
"""

import json
from contextlib import suppress
from pathlib import Path

from nanobatch import __version__
from nanobatch.jobs.results import Json, json_line
from nanobatch.request.options import OPTIONS

FORMAT, VERSION = "nanobatch job", 2
# These, the model's files and the row options tell one job from another.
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
        if record["format"] == FORMAT and record["version"] <= VERSION and is_sound:
            return record
    raise ValueError(f"{path} is damaged, or is from a newer nanobatch; upgrade, or remove it to skip its checks")


def runs_of(record: Json) -> list[Json]:
    """The settings of the job itself, and then of each --retry."""
    return [record, *record["retries"]]


def inherited(earlier: Json) -> Json:
    """What a job's first run settles for all later ones. Version 1 did not note the last three."""
    unnoted = {"rules": 1 if "output_format" in earlier else 0, "arithmetic": "floats"}
    return unnoted | {key: earlier[key] for key in ("seed", "rules", "arithmetic", "date") if key in earlier}


def next_record(output: Path, header: Json, columns: Json | None) -> Json | None:
    """The record after this run. A job that is killed just after writing it will come to the same one again."""
    run = {"nanobatch": __version__} | header
    run = {
        key: value for key, value in run.items() if key not in ("format", "version", "overwrite", "retry", "updates")
    }
    if not header["updates"] and not header["retry"]:
        return {"format": FORMAT, "version": VERSION, **run, "columns": columns, "retries": []}
    if record := read_record(output):
        record["most_rows"] = max(most_rows(record), run["rows"])
        record |= {key: run[key] for key in ("rows", "prompts", "limit", "date")}
        record |= {"version": VERSION, "columns": record.get("columns") and columns}
        if header["retry"] and record["retries"][-1:] != [run]:
            record["retries"].append(run)
    return record


def most_rows(record: Json) -> int:
    return int(record.get("most_rows") or record["rows"])


def changes(old: Json, new: Json) -> dict[str, str]:
    """What makes `new` another job than `old`: for each setting that differs, a few words on how."""
    found = {}
    pairs = {name: (old.get(name), new.get(name)) for name in SETTINGS}
    for name in "model", "adapter":
        then, now = old.get(f"{name}_files"), new.get(f"{name}_files")
        if then and now and (files := sorted({file for file, _ in then.items() ^ now.items()})):
            found[name] = f"in --{name}, {', '.join(files):.200} changed"
            if str(old[name]).startswith("folder:"):  # whose fingerprint would say less
                del pairs[name]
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
