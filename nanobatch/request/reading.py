"""From keywords and dicts to a checked Request. A row's own options are laid over those of its job."""

import difflib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Unpack

from nanobatch.request import spellings
from nanobatch.request.options import ALIASES, CONSTRAINTS, OPTIONS, PROMPT_KEYS, Options, Request
from nanobatch.request.rules import NOT_NEGATIVE, is_text
from nanobatch.request.spellings import LACKING, NESTED_KEYS, OPTION_KEYS, OURS_INSTEAD, prompt_kind
from nanobatch.request.template import fill, read_template

HOTTEST = 2  # as in OpenAI's API. A row with a higher temperature is about the weather
TOO_DEEP = "the row's lists and objects are nested too deeply"


def job_defaults(**options: Unpack[Options]) -> Request:
    """The options of a whole job, as a Request without a prompt. A bad one raises ValueError."""
    template = read_template(options.pop("template", None))  # no row can set this one
    if template is not None and not is_text(template):
        raise ValueError(f"template must be text or the name of a file, not {template!r:.80}")
    for name in options:
        if name not in OPTION_KEYS:
            meant = near_miss(name)
            raise ValueError(f"unknown option {name!r}" + (f"; did you mean {meant!r}?" if meant else ""))
    return with_options(Request(seed=secrets.randbits(32), template=template, now=datetime.now()), options)


def make_request(prompt: Any, index: int, defaults: Request) -> Request:
    """A string, or a dict of a prompt and its own options. A bad one gives a Request with an `error`."""
    request = replace(defaults, index=index)
    try:
        request = with_prompt(request, prompt)
    except ValueError as error:
        return replace(request, error=str(error))
    except RecursionError:
        return replace(request, error=TOO_DEEP)
    if request.journal_version == 1:
        return request
    if is_empty(request):
        return replace(request, error="the row is empty, so there is nothing to answer")
    if request.n > 1 and request.num_beams == 1 and not (request.temperature or request.has_temperature):
        return replace(request, temperature=1.0)  # at 0, all samples would be the same
    return request


def with_prompt(request: Request, prompt: Any) -> Request:
    if request.template is not None:  # then every key is data
        text, holes = fill(request.template, prompt)
        return replace(request, prompt=text, holes=holes)
    if isinstance(prompt, str):
        return replace(request, prompt=prompt)
    if kind := prompt_kind(prompt):
        prompt = {kind: prompt}
    if not isinstance(prompt, Mapping):
        raise ValueError(
            f"a prompt must be text or a dict, or a list of ids or of messages, not {type(prompt).__name__}"
        )
    return with_row(request, prompt)


def with_row(request: Request, row: Mapping[str, Any]) -> Request:
    """The request with a dict's prompt and options. Its other keys are the user's data."""
    if request.journal_version > 1:
        row = {**row, **{key: spellings.without_arrows_nulls(row[key]) for key in NESTED_KEYS if key in row}}
        if NOT_NEGATIVE.allows(degrees := row.get("temperature", 0)) and degrees > HOTTEST:
            raise ValueError(f"a row's own temperature is at most {HOTTEST}, not {degrees}; if it is data, rename it")
    request = with_options(request, row)
    given = spellings.prompt_keys(row)
    if len(given) != 1:
        keys = (f"{key} (null)" if key in PROMPT_KEYS else str(key) for key in row)
        found = ", ".join(given or keys) or "no keys"
        raise ValueError(f"a row needs exactly one of prompt, messages and prompt_ids; this one has {found}")
    lacking = [key for key, value in row.items() if spellings.is_lacking(key, value)]
    notes = [f"the key {key!r} is kept as data: it is an option of other libraries, but not here" for key in lacking]
    return replace(request, **given, own_seed=row.get("seed") is not None).noting(*notes)


def is_empty(request: Request) -> bool:
    """Whether the row gives a template nothing, or gives nothing to label. Other empty text starts a new document."""
    if not isinstance(text := request.prompt, str):
        return False
    if request.holes:
        return not any(text[hole.start : hole.stop].strip() for hole in request.holes)
    return not text.strip() and bool(request.choices or (request.constraint and (request.chat or request.system)))


def with_options(request: Request, given: Mapping[str, Any]) -> Request:
    """The request with the options in `given` checked and laid over its own. Other keys are passed over."""
    changes = checked_options(given)
    constraints = [name for name in CONSTRAINTS if changes.get(name) is not None]
    if len(constraints) > 1:
        raise ValueError(f"give at most one constraint, not {' and '.join(constraints)}")
    if constraints:  # a row's constraint replaces the job's, of whatever kind
        changes = dict.fromkeys(CONSTRAINTS) | changes
    if changes.get("chat") is False:
        changes.setdefault("system", None)
    request = replace(request, **changes, has_temperature=request.has_temperature or "temperature" in changes)

    if request.system is not None and request.chat is False:
        raise ValueError("system needs the chat template, but chat is off")
    if 1 < request.num_beams < request.n:
        raise ValueError(f"n={request.n} is more than num_beams={request.num_beams}; each result is one beam")
    if request.rank_choices and (request.n > 1 or request.num_beams > 1):
        raise ValueError("rank_choices gives one result, so it does not go with n or num_beams")
    if request.rank_choices and (request.reasoning_end or request.thinking):
        name = "reasoning_end" if request.reasoning_end else "thinking"
        raise ValueError(f"rank_choices writes nothing, so it does not go with {name}; use choices alone")
    return request


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options among the keys, under our own names."""
    changes: dict[str, Any] = {}
    keys: dict[str, str] = {}  # how each was spelled
    for key, value in given.items():
        if key not in OPTION_KEYS or (value is None and key not in OPTIONS):
            continue
        if key == "tools" and isinstance(value, str) and not value:  # as a data set has it for a chat without any
            continue
        if key == "logprobs" and value is True and given.get("top_logprobs") is not None:
            continue
        name, value = spellings.in_our_words(key, value)
        if value is None:  # switches off what can be off, and otherwise means "not given"
            if OPTIONS[name].default is None and name != "seed":
                changes.setdefault(name, None)
            continue
        rule = OPTIONS[name].metadata["rule"]
        if not rule.allows(value):
            raise ValueError(f"{key} must be {rule.wording}, not {value!r:.80}")
        if name in keys and changes[name] != value:
            raise ValueError(f"{' and '.join(sorted([keys[name], key], key=len))} mean the same; give only one")
        changes[name] = rule.kind(value) if rule.kind in (int, float) else value  # numpy's numbers become Python's
        keys[name] = key
    return changes


@lru_cache(maxsize=1024)  # the same keys come in every row
def near_miss(key: Any) -> str | None:
    """The option that `key` seems to be a misspelling of, or another library's name for."""
    if not isinstance(key, str) or key in OPTION_KEYS or key in LACKING or key in PROMPT_KEYS:
        return None
    key = key.lower().replace("-", "_")
    if key in ("tool", "hook", "n_tokens"):  # common columns, one or two letters from an option
        return None
    close = difflib.get_close_matches(key, [*OPTIONS, *ALIASES], n=1, cutoff=0.85)
    return OURS_INSTEAD.get(key, close[0] if close else None)


# ---------------------------------------------------------------------------------------------------- lists of prompts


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
