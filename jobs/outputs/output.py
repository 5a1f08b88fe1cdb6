"""What kind of file --output is: JSON Lines, or a table with the input's columns."""

import warnings
from collections.abc import Callable
from pathlib import Path

from jobs.inputs.files import require
from jobs.inputs.prompts import Prompts
from jobs.outputs.csv_output import write_csv
from jobs.outputs.joining import Table, input_columns

OUTPUT_FORMATS = ("jsonl", "csv", "parquet")
MISLEADING = (".csv", ".tsv", ".json", ".xlsx", ".parquet", ".gz")  # as the name of a file of JSON Lines


def format_of(name: str) -> str:
    suffix = Path(name).suffix.lower()[1:]
    return suffix if suffix in OUTPUT_FORMATS else "jsonl"


def warn_of_name(name: str, kind: str) -> None:
    if kind == "jsonl" and Path(name).suffix.lower() in MISLEADING:
        cure = f"; --output-format {format_of(name)} changes that" if format_of(name) != kind else ""
        warnings.warn(f"{name} will hold JSON Lines, whatever its name says{cure}", stacklevel=1)


def table_writer(kind: str, prompts: Prompts) -> Callable[[Path, Path], None] | None:
    """What turns the merged results into the output. Whatever would stop it stops the job now, before the work."""
    if kind == "jsonl":
        return None
    if prompts.batch:
        raise ValueError("a batch file is answered with OpenAI's JSON Lines, not a table; name the --output .jsonl")
    write = write_csv
    if kind == "parquet":
        require("pyarrow", "writing Parquet")
        from jobs.outputs.parquet_output import write_parquet as write
    inputs = input_columns(prompts)
    return lambda merged, path: write(Table(prompts, inputs, merged), path)
