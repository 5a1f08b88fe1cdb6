"""What kind of file --output is: JSON Lines, or a table with the input's columns."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nanobatch.jobs.inputs.files import require
from nanobatch.jobs.inputs.prompts import Prompts
from nanobatch.jobs.outputs.csv_output import EXCEL_ROWS, write_csv
from nanobatch.jobs.outputs.finished import Finished
from nanobatch.jobs.outputs.joining import Table, input_columns
from nanobatch.jobs.outputs.retried import RetriedTable, write_retried_lines

OUTPUT_FORMATS = ("jsonl", "csv", "xlsx", "parquet")
MISLEADING = (".csv", ".tsv", ".json", ".xls", ".xlsx", ".parquet", ".gz")  # as the name of a file of JSON Lines
Convert = Callable[[Path, Path], None]  # from the journals' results, as JSON Lines in order, to the output


def format_of(name: str) -> str:
    suffix = Path(name).suffix.lower()[1:]
    return suffix if suffix in OUTPUT_FORMATS else "jsonl"


def warn_of_name(name: str, kind: str) -> None:
    if kind == "jsonl" and Path(name).suffix.lower() in MISLEADING:
        cure = f"; --output-format {format_of(name)} changes that" if format_of(name) != kind else ""
        warnings.warn(f"{name} will hold JSON Lines, whatever its name says{cure}", stacklevel=1)


def converter(kind: str, prompts: Prompts) -> Convert | None:
    """None if the merged results are the output. What would stop the conversion stops the job now, before the work."""
    if kind == "jsonl":
        return None
    write, inputs = table_writer(kind, prompts), input_columns(prompts)
    return lambda merged, path: write(Table(prompts, inputs, merged), path)


def retry_converter(old: Finished, retried: bytearray) -> Convert:
    if old.kind == "jsonl":
        return partial(write_retried_lines, old, retried)
    write = table_writer(old.kind, old.prompts)
    return lambda merged, path: write(RetriedTable(old, retried, merged), path)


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
    return write_csv
