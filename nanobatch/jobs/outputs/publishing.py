"""Putting the new output in the place of the old, so that a kill or a slip at any moment loses nothing."""

import filecmp
import json
import os
import shutil
from itertools import count
from pathlib import Path

from nanobatch.jobs.journal.journal import Journal
from nanobatch.jobs.journal.record import next_record, record_path
from nanobatch.jobs.messages import say
from nanobatch.jobs.outputs.finished import Finished
from nanobatch.jobs.outputs.joining import Joined
from nanobatch.jobs.outputs.output import Writer
from nanobatch.jobs.results import has_failed, json_line


def publish(journal: Journal, joined: Joined, write: Writer) -> None:
    """Each file is written in the journal's folder first. The journals go last."""
    output, header, entries = journal.output, journal.header, joined.entries
    merged, scratch = journal.folder / "merged", journal.folder / "scratch"
    try:
        record = next_record(output, header, write(joined, merged))
        if output.exists() and not (joined.old or header["overwrite"] or filecmp.cmp(merged, output, shallow=False)):
            raise FileExistsError(f"{output} has appeared since the job began; move it away")

        with scratch.open("w", encoding="utf-8") as file:
            file.writelines(
                json_line(line) for at in entries.gone for line in entries.results[at] if not has_failed(line)
            )
        if scratch.stat().st_size:
            say(f"the results of rows that are gone are kept in {keep_beside(scratch, output, '.jsonl')}")
        if joined.old and may_lose_work(joined.old):
            shutil.copyfile(output, scratch)
            say(f"the old output is kept as {keep_beside(scratch, output, output.suffix)}")

        moves = [(merged, output)]
        if record:
            scratch.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
            # An updated record is true of the old output too, and names the new one's columns. A new job's is not.
            moves.insert(0 if joined.old else 1, (scratch, record_path(output)))
        for source, target in moves:
            move(source, target, output)
    finally:
        merged.unlink(missing_ok=True)
        scratch.unlink(missing_ok=True)
    for path in journal.paths():
        path.unlink()


def may_lose_work(old: Finished) -> bool:
    if old.kind == "xlsx":
        from nanobatch.jobs.outputs.excel_output import is_edited

        if is_edited(old.path):  # openpyxl does not know all that a workbook can hold
            return True
    return any(map(old.is_worth_keeping, old.gone))


def keep_beside(source: Path, output: Path, suffix: str) -> str:
    """Under the first free name, such as moods.old1.csv."""
    names = (output.with_name(f"{output.stem}.old{number}{suffix}") for number in count(1))
    target = next(path for path in names if not path.exists() or filecmp.cmp(source, path, shallow=False))
    move(source, target, output)
    return target.name


def move(source: Path, target: Path, output: Path) -> None:
    """Whoever may not read the output may not read the files beside it."""
    with source.open("ab") as file:
        os.fsync(file.fileno())  # the journals are about to go
    if output.exists():
        shutil.copymode(output, source)
    try:
        source.replace(target)
    except PermissionError:  # on Windows
        raise PermissionError(f"cannot replace {target}; close it in Excel, or whatever has it open") from None
