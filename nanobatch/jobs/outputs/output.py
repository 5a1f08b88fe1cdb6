"""Writing --output, as JSON Lines or a table, so that a kill or a slip at any moment loses nothing."""

import filecmp
import json
import os
import shutil
import warnings
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path

from nanobatch.jobs.inputs.files import require
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.journal.journal import Journal
from nanobatch.jobs.journal.record import next_record, record_path
from nanobatch.jobs.messages import say
from nanobatch.jobs.outputs.columns import Table, input_columns
from nanobatch.jobs.outputs.csv_output import EXCEL_ROWS, write_csv
from nanobatch.jobs.outputs.joining import Joined
from nanobatch.jobs.results import Json, has_failed, json_line

OUTPUT_FORMATS = ("jsonl", "csv", "xlsx", "parquet")
MISLEADING = (".csv", ".tsv", ".json", ".xls", ".xlsx", ".parquet", ".gz")  # as the name of a file of JSON Lines
Writer = Callable[[Joined, Path], Json | None]  # returns a table's columns, for the job's record


def format_of(name: str) -> str:
    suffix = Path(name).suffix.lower()[1:]
    return suffix if suffix in OUTPUT_FORMATS else "jsonl"


def warn_of_name(name: str, kind: str) -> None:
    if kind == "jsonl" and Path(name).suffix.lower() in MISLEADING:
        cure = f"; --output-format {format_of(name)} changes that" if format_of(name) != kind else ""
        warnings.warn(f"{name} will hold JSON Lines, whatever its name says{cure}", stacklevel=1)


def writer_of(kind: str, prompts: Prompts) -> Writer:
    """What would stop the writing stops the job now, before the work."""
    if kind == "jsonl":
        return Joined.write_lines
    write_table, inputs = table_writer(kind, prompts), input_columns(prompts)

    def write(joined: Joined, path: Path) -> Json:
        write_table(table := joined.table(inputs), path)
        return table.columns.as_recorded()

    return write


def table_writer(kind: str, prompts: Prompts) -> Callable[[Table, Path], None]:
    if prompts.batch:
        raise ValueError("a batch file is answered with OpenAI's JSON Lines, not a table; name the --output .jsonl")
    if kind == "parquet":
        require("pyarrow", "writing Parquet")
        from nanobatch.jobs.outputs.parquet_output import write_parquet

        return write_parquet
    if kind == "xlsx":
        if len(prompts.hashes) >= EXCEL_ROWS:
            raise ValueError(f"a workbook holds {EXCEL_ROWS:,} rows at most; name the --output .csv or .parquet")
        require("openpyxl", "writing an .xlsx workbook")
        from nanobatch.jobs.outputs.excel_output import write_excel

        return write_excel
    return lambda table, path: write_csv(chain([table.columns.names], (row for _, _, row in table.rows())), path)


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
        if joined.old and joined.old.may_lose_work():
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
