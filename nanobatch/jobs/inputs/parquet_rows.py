"""Reading a Parquet file a batch at a time, through pyarrow."""

import base64
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from nanobatch.jobs.inputs.files import Record

BATCH = 256  # rows


def read_batches(file: IO[bytes]) -> Iterator[Any]:
    try:
        # With a buffer, not even one row group is held whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from table.iter_batches(BATCH, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is a Parquet file that is damaged or cut short ({error})") from None


def read_parquet(file: IO[bytes]) -> Iterator[Record]:
    """A row's `line` is its number, from 1."""
    number = 0
    for batch in read_batches(file):
        names = batch.schema.names
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"it has the column {twice[0]!r} twice; rename one")
        for values in zip(*map(values_of, batch.columns), strict=True):
            number += 1
            yield Record(number, dict(zip(names, map(as_json, values), strict=True)))


def values_of(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    except (ValueError, OverflowError):  # Python has no nanoseconds, and no year past 9999
        return list(column.cast(pyarrow.string()).to_pylist())


def as_json(value: Any) -> Any:
    """Dates and decimals become their text, and bytes their base64."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)
