"""The flags that a row can set too. They come from request.OPTIONS, with their help and their checks."""

import argparse
import importlib.util
import json
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from nanobatch.jobs.inputs.files import read_whole
from nanobatch.jobs.inputs.tables import with_newlines
from nanobatch.request.options import ALIASES, OPTIONS
from nanobatch.request.rules import Rule, whole
from nanobatch.request.template import saved_template
from nanobatch.schema.python_types import is_python_type

ROW_FLAGS = [name for name in OPTIONS if name not in ("logits_processor", "hooks")]
GROUP_FROM = {"max_new_tokens": "prompt and length", "temperature": "decoding", "regex": "constraints"}
PYTHON_TYPE = re.compile(r'([\w.]+|[^{"]+\.py):[\w.]+')
# These take their value itself, or the name of a file that holds it. Each has an example for its errors.
JSON_FLAGS = {
    "json_schema": '{"type": "integer"}',
    "response_format": '{"type": "json_object"}',
    "tools": '[{"type": "function", "function": {"name": "search"}}]',
    "chat_template_kwargs": '{"enable_thinking": false}',
    "logit_bias": '{"198": -100}',
}


def add_row_flags(parser: argparse.ArgumentParser) -> None:
    for name in ROW_FLAGS:
        if name in GROUP_FROM:
            add = parser.add_argument_group(GROUP_FROM[name]).add_argument
        add(*map(flag_of, [name, *(alias for alias, meant in ALIASES.items() if meant == name)]), **row_flag(name))
        if name == "logprobs":
            add("--top-logprobs", metavar="N", type=row_flag(name)["type"], help="OpenAI's name for --logprobs")
        if name == "json_schema":
            add("--response-format", metavar="JSON|FILE", help="OpenAI's way to give a schema")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def row_flag(name: str) -> dict[str, Any]:
    """What argparse needs to know about an option. A flag that is not given is None."""
    option = OPTIONS[name]
    rule, help = option.metadata["rule"], option.metadata["help"]
    if name == "chat":
        help += " (default: on if it has one, unless a --template ends in a cue, such as Mood:)"
    elif option.default:
        help += f" (default: {'on' if option.default is True else option.default})"
    if name == "stop":
        return {
            "help": rf"{help}; repeatable; \n is a newline",
            "metavar": "TEXT",
            "action": "append",
            "type": as_marker,
        }
    if name == "reasoning_end":
        return {"help": help, "metavar": "TEXT", "type": as_marker}
    if name == "choices":
        return {"help": help, "metavar": "TEXT", "action": "extend", "nargs": "+", "type": as_utf8}
    if name == "stop_token_ids":
        return {"help": help, "metavar": "ID", "action": "extend", "nargs": "+", "type": as_number(whole(0))}
    if name == "json_schema":
        return {"help": f"{help}; module:Class names a Python type, with its validators", "metavar": "JSON|FILE"}
    if name == "top_k":  # which also takes vLLM's -1
        rule = replace(rule, allows=whole(-1).allows)
    if name in JSON_FLAGS or name == "grammar":
        return {"help": help, "metavar": "JSON|FILE" if name in JSON_FLAGS else "TEXT|FILE"}
    if rule.kind is bool:
        action = "store_true" if option.default is False else argparse.BooleanOptionalAction
        return {"help": help, "action": action, "default": None}
    if rule.kind is str:
        return {"help": help, "metavar": "TEXT", "type": as_utf8}
    return {"help": help, "metavar": "N" if rule.kind is int else "X", "type": as_number(rule)}


def row_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The row options that were given, with their files read and their JSON parsed."""
    names = [*ROW_FLAGS, "top_logprobs", "response_format"]
    options = {name: value for name in names if (value := getattr(flags, name)) is not None}
    if "grammar" in options:
        options["grammar"] = text_or_file("grammar", flags.grammar)
        if "::=" not in options["grammar"]:
            fault = "has no rule" if is_file(flags.grammar) else "is neither a file nor a rule"
            raise ValueError(f"--grammar: {flags.grammar!r:.60} {fault} of GBNF, such as: root ::= [0-9]+")
    return options | {name: load_json(name, options[name]) for name in JSON_FLAGS if name in options}


def check_choices(choices: list[str]) -> None:
    """The shell parts them at spaces. Parted in any other way, they would give every row a wrong label."""
    text = " ".join(choices)
    parts = re.split(r"[,;|/]", text) if re.search(r"[,;|/]", text) else text.split()
    if len(parts) > 1 and all(choice.endswith(",") for choice in choices[:-1]):
        meant = shlex.join(filter(None, (part.strip("[]\"' ") for part in parts)))
        raise ValueError(f"--choices takes each choice apart, with a space between; write --choices {meant}")


def text_or_file(name: str, text: str) -> str:
    try:
        return read_whole(text) if is_file(text) else as_utf8(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{flag_of(name)} {error}") from None


def load_json(name: str, text: str) -> Any:
    if name == "json_schema" and PYTHON_TYPE.fullmatch(text) and not is_file(text):
        return import_type(text)
    example = JSON_FLAGS[name]
    try:
        value = json.loads(text_or_file(name, text))
    except (json.JSONDecodeError, RecursionError) as error:
        fault = f"{text} is not valid JSON" if is_file(text) else f"{text!r:.60} is neither a file nor valid JSON"
        raise ValueError(f"{flag_of(name)}: {fault} ({error}); give JSON such as {example}") from None
    if not isinstance(value, dict | list | bool):
        kind = "array" if example.startswith("[") else "object"
        raise ValueError(f"{flag_of(name)} must be a JSON {kind}, such as {example}, not {value!r:.60}")
    return value


def import_type(text: str) -> Any:
    """From module:Class, or file.py:Class. The user's code runs, as it would in an import."""
    module, _, name = text.rpartition(":")
    try:
        kind = attrgetter(name)(import_module(module))
    except Exception as error:  # the module may raise anything
        raise ValueError(f"--json-schema {text} cannot be imported: {type(error).__name__}: {error}") from None
    if not is_python_type(kind) and not isinstance(kind, dict):
        raise ValueError(f"--json-schema {text} must be a Pydantic class, a dataclass or a TypedDict, not {kind!r:.60}")
    return kind


def import_module(name: str) -> ModuleType:
    """A file in the working folder comes first, even if it is called schema.py or model.py like one of ours."""
    path = Path(name if name.endswith(".py") else f"{name}.py").expanduser().absolute()
    sys.path.append(str(path.parent))
    if not name.endswith(".py") and not path.is_file():
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Pydantic looks up annotations there
    spec.loader.exec_module(module)
    return module


def load_template(text: str) -> str:
    template = text_or_file("template", text)
    return saved_template(template, text) if is_file(text) else with_newlines(template)


def as_number(rule: Rule) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with suppress(ValueError):
            if rule.allows(value := rule.kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {rule.wording}, not {text!r}")

    return parse


def as_utf8(text: str) -> str:
    """Under an ASCII locale, Python hands over every other byte of an argument as an escape."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("must be UTF-8 text") from None


def as_marker(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return with_newlines(as_utf8(text))


def is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)  # a pipe counts, as in <(command)
