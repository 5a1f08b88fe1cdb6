"""What counts as a list of prompts: any iterable, one prompt alone, or a table that is already in memory."""

from collections.abc import Iterable, Mapping
from typing import Any

from request.options import PROMPT_KEYS
from request.spellings import OPTION_KEYS, prompt_kind


def as_many(prompts: Any, template: str | None = None) -> Iterable[Any]:
    """The prompts one by one. Iterating over a data frame would give its columns; a datasets.Dataset gives its rows."""
    if hasattr(prompts, "itertuples"):  # pandas
        return frame_rows(prompts)
    if hasattr(prompts, "iloc") and any(key in prompts.index for key in PROMPT_KEYS):  # a Series that is one row
        return frame_rows(prompts.to_frame().T)
    for method in ("to_dicts", "to_pylist"):  # polars, pyarrow
        if hasattr(prompts, method):
            return list(getattr(prompts, method)())
    alone = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    if template is None and prompt_kind(prompts):  # under a template, numbers and dicts with a role are rows of data
        alone = True
    return [prompts] if alone else prompts


def frame_rows(frame: Any) -> list[dict[Any, Any]]:
    """A pandas DataFrame's rows as JSON would have them: an empty cell is None, and an array is a list."""
    if repeated := [*frame.columns[frame.columns.duplicated()]]:
        raise ValueError(f"the data frame has two columns named {repeated[0]!r}; rename one")
    columns = []
    for name, column in frame.items():
        gaps = column.isna().tolist()
        cells = [None if gap else plain(cell) for cell, gap in zip(column.tolist(), gaps, strict=True)]
        are_whole = all(cell is None or (isinstance(cell, float) and cell.is_integer()) for cell in cells)
        if are_whole and (any(gaps) or name in OPTION_KEYS):
            cells = [cell if cell is None else int(cell) for cell in cells]  # a gap turns whole numbers into floats
        columns.append(cells)
    return [dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True)]


def plain(cell: Any) -> Any:
    cell = cell.tolist() if hasattr(cell, "tolist") and not isinstance(cell, type) else cell  # numpy's
    if isinstance(cell, dict):
        return {key: plain(item) for key, item in cell.items()}
    return [plain(item) for item in cell] if isinstance(cell, list) else cell
