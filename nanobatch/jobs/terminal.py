"""Results on stdout, and how a terminal shows them to a person: as prompt and answer."""

import os
import sys
from contextlib import ExitStack, suppress
from typing import Any

from tqdm import tqdm

from nanobatch.jobs.messages import printable
from nanobatch.jobs.results import json_line
from nanobatch.request.options import Request
from nanobatch.request.result import Result


def write(text: str) -> None:
    """To stdout, at once, and around the progress bar."""
    try:
        with tqdm.external_write_mode() if sys.stdout.isatty() else ExitStack():
            print(text, end="", flush=True)
    except OSError:
        with suppress(OSError):  # or Python tries to write the rest as it exits, and complains again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def show_prompt(request: Request, row: Any) -> str:
    text = request.prompt if isinstance(request.prompt, str) else row
    if isinstance(request.messages, list) and request.messages and isinstance(request.messages[-1], dict):
        text = request.messages[-1].get("content")
    text = text if isinstance(text, str) else json_line(row).rstrip()
    return styled(text if len(text) <= 600 else f"{text[:300]} [...] {text[-300:]}", "1")  # bold


def show_remarks(result: Result, request: Request) -> str:
    """What there is to say about a result besides its text."""
    remarks = [f"sample {result.sample + 1} of {request.n}"] if request.n > 1 else []
    if result.error:
        remarks.append(f"failed: {result.error}")
    if result.finish_reason == "length":
        remarks.append("cut at the token limit")
    if result.score is not None:
        remarks.append(f"score {result.score:.3f}")
    if result.logprobs is not None:
        remarks.append(f"log-probability {sum(result.logprobs):.3f}")
    remarks += [f"{choice} {prob:.1%}" for choice, prob in (result.choice_probs or {}).items()]
    return styled(f"{' ' * bool(result.text)}[{', '.join(remarks)}]", "2") if remarks else ""  # faint


def show_reasoning(result: Result) -> str:
    return styled(result.reasoning.strip(), "2") + "\n" if result.reasoning else ""


def show_results(results: list[Result], request: Request, row: Any) -> str:
    answers = [
        show_reasoning(result) + printable(result.text or "") + show_remarks(result, request) for result in results
    ]
    return "\n".join([show_prompt(request, row), *answers]) + "\n\n"


def styled(text: str, code: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return printable(text) if plain else f"\x1b[{code}m{printable(text)}\x1b[0m"
