"""A prompt with placeholders (holes), such as "Translate {Text} into {language}:", filled from each row."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from nanobatch.request.token_text import TAG, sample_chat
from nanobatch.tokenizer import MARK, Tokenizer

NAME = r"[^\W\d][\w .-]*(?<! )"  # what is surely meant as a column, unlike {3}, { x } or {"a": 1}
PATH = r"(?:\[[^\[\]]*\]|\.\w+)*"
SPEC = r":(?:[^\s{}]?[<>=^])?[-+]?#?\d*[,_]?(?:\.\d+)?[bdeEfFgGnosxX%]?"  # as in {price:.2f}, unlike {color:red}
HOLE = rf"{NAME}{PATH}(?:![rsa])?(?:{SPEC})?"
BRACES = re.compile(r"\{(\{" + HOLE + r"\})\}|\{([^{}\n]+)\}")
PARTS = re.compile(rf"\s*([^\[\].:!|]+?)({PATH})(!.)?(?::(\S.*?)?)?(\s*\|.*?)?\s*")  # a column, and what is done to it
CUE = re.compile(r"""(?:[:：=→]|[-=]>)[\s*"'“(\[{]*\Z""")  # as in "Mood:", "2 + 2 =" or 'Title: "'


def read_template(template: Any) -> Any:
    """The text in the file that `template` names, or else `template` itself."""
    if not isinstance(template, os.PathLike) and not (isinstance(template, str) and os.path.isfile(template)):
        return template
    try:
        return saved_template(Path(template).read_text(encoding="utf-8-sig"), str(template))
    except UnicodeError:
        raise ValueError(f"the template {template} is not UTF-8; save the file with the UTF-8 encoding") from None


def saved_template(text: str, path: str) -> str:
    """A file's text as a template. Editors end a file with a newline that nobody means as part of the prompt."""
    if not holes_in(text):
        raise ValueError(f"the template in {path} has no {{column}} to fill in")
    return text.removesuffix("\n")


@lru_cache(maxsize=8)
def wrapping(template: str, tokenizer: Tokenizer) -> tuple[bool, str]:
    """Whether a chat model gets the filled template as a user's message, and why. If not, it gets raw text."""
    turn_start = sample_chat(tokenizer, MARK).partition(MARK)[0]  # its tags need not be special tokens: [INST]
    if tokenizer.control.search(template) or any(tag in template for tag in TAG.findall(turn_start)[-1:]):
        return False, "it spells control tokens"
    if CUE.search(template):
        return False, "it ends in a cue"
    return True, "it reads as an instruction"


def fill(template: str, row: Any) -> tuple[str, tuple[range, ...]]:
    """The prompt, and where in it the row's values stand.

    Braces around a column's name give its value, {{name}} gives {name}, and braces that are no hole stay as they are.
    """
    columns = columns_of(row)
    names = "prompt" if isinstance(row, str) else f"{', '.join(map(str, row)):.300}" or "none"
    prompt, holes, copied = "", [], 0
    for match in BRACES.finditer(template):
        prompt, copied = prompt + template[copied : match.start()], match.end()
        escaped, hole = match.groups()
        value = None if escaped else value_for(hole, columns)
        if value is None:
            if hole and re.fullmatch(HOLE, hole):
                raise ValueError(f"the template needs the column {hole!r}, but the row's columns are: {names}")
            prompt += escaped or match[0]
        elif template[match.start() - 1 : match.end() + 1] == f"{{{match[0]}}}" and hole != hole.strip():
            raise ValueError(f"the template has {{{match[0]}}}, as Jinja would; write {{{hole.strip()}}}")
        else:
            holes.append(range(len(prompt), len(prompt) + len(value)))
            prompt += value
    if not holes:
        raise ValueError(f"the template is neither a file nor text with a {{column}}; the columns are: {names}")
    return prompt + template[copied:], tuple(holes)


def columns_of(row: Any) -> dict[Any, Any]:
    """Each value under its column's own name, and under its plain name."""
    columns = {"prompt": row} if isinstance(row, str) else row
    if not isinstance(columns, Mapping):
        raise ValueError(f"a row must be text or a JSON object, not {type(row).__name__}")
    return {plain_name(str(name)): value for name, value in columns.items()} | dict(columns)


def holes_in(template: str) -> list[str]:
    """What stands between each pair of single braces."""
    return [hole for _, hole in BRACES.findall(template) if hole]


def empty_holes(template: str, row: Any) -> list[str]:
    """The holes that this row fills with nothing but white space."""
    columns = columns_of(row)
    values = {hole: value_for(hole, columns) for hole in holes_in(template)}
    return [hole for hole, value in values.items() if value is not None and not value.strip()]


def has_columns(template: str, names: Iterable[str]) -> bool:
    """Whether a table with these columns can fill the template."""
    columns, holes = columns_of(dict.fromkeys(names)), holes_in(template)
    unfilled = [hole for hole in holes if parse_hole(hole, columns) is None]
    return len(unfilled) < len(holes) and not any(re.fullmatch(HOLE, hole) for hole in unfilled)


def parse_hole(hole: str, columns: Collection[Any]) -> tuple[str, str, str, str, str] | None:
    """The column that it names, and what is done to the value. None if it names no column."""
    name, path, conversion, spec, jinja = hole, "", "", "", ""
    if hole not in columns and plain_name(hole) not in columns and (parts := PARTS.fullmatch(hole)):
        name, path, conversion, spec, jinja = parts.groups("")
    if name not in columns and (name := plain_name(name)) not in columns:
        return None
    return name, path, conversion, spec, jinja


def value_for(hole: str, columns: dict[Any, Any]) -> str | None:
    """The text for a hole such as {name}, {choices[0]}, {user.name} or {price:.2f}. None if it names no column."""
    if (parts := parse_hole(hole, columns)) is None:
        return None
    name, path, conversion, spec, jinja = parts
    value = columns[name]
    try:
        if jinja:
            raise ValueError("it has no filters")
        for key in re.split(r"[.\[]", path)[1:]:
            value = member(value, key.removesuffix("]").strip("'\""))
        if value is None or (isinstance(value, float) and math.isnan(value)):  # as pandas spells an empty cell
            raise ValueError("it is null")
        if isinstance(value, str) and not conversion and re.search("[deEfFgG%]$", spec):  # a CSV has only text
            value = int(value) if spec.endswith("d") else float(value)
        if conversion or spec:
            if re.search(r"\d{5}", spec):
                raise ValueError("a width or a precision has at most four digits")
            return f"{{{conversion}:{spec}}}".format(value)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"it has no member {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the template needs {hole!r}, but {cause}") from None
    is_json = isinstance(value, bool | int | float | list | tuple | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)


def member(value: Any, key: str) -> Any:
    if isinstance(value, list | tuple):
        return value[int(key)]
    if isinstance(value, Mapping):
        return value[key]
    raise TypeError(f"{value!r:.40} is neither a list nor an object")


def plain_name(name: str) -> str:
    """One spelling for "Max Tokens", "max-tokens" and "max_tokens"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
