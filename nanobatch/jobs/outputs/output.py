"""What kind of file --output is: JSON Lines, or a table with the input's columns."""

import warnings
from collections.abc import Callable
from itertools import chain
from pathlib import Path

from nanobatch.jobs.inputs.files import require
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.outputs.columns import input_columns
from nanobatch.jobs.outputs.csv_output import EXCEL_ROWS, write_csv
from nanobatch.jobs.outputs.joining import Joined, Table
from nanobatch.jobs.results import Json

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
        write_table(table := Table(joined, inputs), path)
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
