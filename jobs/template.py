"""--template: a prompt with holes, such as "Translate {Text} into {language}:", filled from each row."""

import json
import re
from typing import Any

NAME = r"[^\W\d][\w .-]*(?<! )"  # what is surely meant as a column, unlike {3}, { x } or {"a": 1}
BRACES = re.compile(r"\{(\{" + NAME + r"\})\}|\{([^{}\n]+)\}")


def fill(template: str, row: Any) -> str:
    """Braces around a column's name give its value, {{name}} gives {name}, and other braces stay as they are."""
    columns = {"prompt": row} if isinstance(row, str) else row
    if not isinstance(columns, dict):
        raise ValueError(f"a row must be text or a JSON object, not {type(row).__name__}")
    spelled = {plain_name(column): column for column in columns}
    names = ", ".join(columns) or "none"
    filled = False

    def value_for(match: re.Match[str]) -> str:
        nonlocal filled
        escaped, name = match.groups()
        if escaped:
            return str(escaped)
        column = name if name in columns else spelled.get(plain_name(name))
        if column is None:
            if re.fullmatch(NAME, name):
                raise ValueError(f"the template needs the column {name!r}, but the row's columns are: {names:.300}")
            return match[0]
        value, filled = columns[column], True
        if value is None:
            raise ValueError(f"the template needs {name!r}, which is null")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    prompt = BRACES.sub(value_for, template)
    if not filled:
        raise ValueError(f"--template is neither a file nor text with a {{column}}; the columns are: {names:.300}")
    return prompt


def plain_name(name: str) -> str:
    """One spelling for "Max Tokens", "max-tokens" and "max_tokens"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def with_newlines(text: str) -> str:
    r"""A newline is hard to type in a shell, so \n stands for one, and \\n for a backslash and an n."""
    return r"\n".join(part.replace(r"\n", "\n") for part in text.split(r"\\n"))
