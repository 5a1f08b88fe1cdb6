"""Telling the user how a job goes: warnings, a progress bar and a summary, all on stderr."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    from request import Request, Result
else:
    from .request import Request, Result


@dataclass
class Stats:
    rows: int = 0
    failures: int = 0
    cut: int = 0  # rows that ended at the token limit
    shortened: int = 0  # rows whose prompt lost its middle to max_prompt_tokens
    tokens: int = 0
    seconds: float = 0.0
    seed: int | None = None  # of the latest sampled row, unless the job names its own
    running: int = 0  # an engine's rows in the batch
    waiting: int = 0  # and in its queue

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def count(self, results: list[Result]) -> None:
        for result in results:
            self.rows += 1
            self.failures += result.finish_reason == "error"
            self.cut += result.finish_reason == "length"
            self.shortened += result.prompt_tokens_cut is not None
            self.tokens += result.completion_tokens
            self.seed = self.seed if result.seed is None else result.seed

    def __str__(self) -> str:
        parts = [plural(self.rows, "row"), f"{self.failures} failed", f"{self.cut} cut at the limit"]
        if self.shortened:
            parts.append(f"{self.shortened} with a shortened prompt")
        parts += [f"{plural(self.tokens, 'token')} in {self.seconds:.1f} s", f"{self.tokens_per_second:.0f} tok/s"]
        if self.seed is not None:
            parts.append(f"seed {self.seed}")
        if self.running or self.waiting:
            parts += [f"{self.running} running", f"{self.waiting} waiting"]
        return ", ".join(parts)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@contextmanager
def progress(total: int | None, seed: int | None, quiet: bool = False) -> Iterator[Callable[[list[Result]], None]]:
    """Gives a function to call with each prompt's results. Draws a bar on a terminal, and ends with a summary."""
    stats, began = Stats(), time.perf_counter()

    def tick(results: list[Result]) -> None:
        stats.count(results)
        stats.seconds = time.perf_counter() - began
        bar.set_postfix_str(f"{stats.tokens_per_second:.0f} tok/s", refresh=False)
        bar.update()

    with tqdm(total=total, unit="prompt", leave=False, smoothing=0, disable=quiet or None) as bar:
        yield tick
    stats.seed = seed
    if not quiet:
        print(stats, file=sys.stderr)


def warn(message: str) -> None:
    """Warn from the line in the user's code that called us."""
    home, frame, level = Path(__file__).parent, sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).parent in (home, home / "engine"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def warn_once(message: str, said: set[str]) -> None:
    """`said` is what this job has been told already."""
    if message not in said:
        said.add(message)
        warn(message)


def warn_of_options(request: Request, has_chat_template: bool, said: set[str]) -> None:
    """Options that will not do what their user probably expects."""
    if has_chat_template and request.prompt is not None and request.chat is None and request.system is None:
        warn_once("this is a chat model, but the prompt is raw text: say chat=True, or chat=False if you mean it", said)
    if request.temperature == 0 and (request.top_k or request.top_p < 1 or request.min_p):
        warn_once("top_k, top_p and min_p do nothing without a temperature above 0", said)
    if request.temperature == 0 and request.n > 1 and request.num_beams == 1:
        warn_once("without a temperature above 0, the n samples of a prompt are all the same", said)
    if request.stop and request.constraint:
        warn_once("stop strings are ignored under a constraint, which decides where the text ends", said)


def warn_of_results(request: Request, results: list[Result], said: set[str]) -> None:
    for error in dict.fromkeys(result.error for result in results if result.error):
        warn(f"row {request.index} failed: {error}")
    if request.constraint and any(result.finish_reason == "length" for result in results):
        warn_once("some constrained rows ran short of tokens and were closed early: raise max_new_tokens", said)
