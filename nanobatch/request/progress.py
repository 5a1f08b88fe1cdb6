"""How far a job has come: its totals, a progress bar and the closing summary."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

from nanobatch.request.options import Request
from nanobatch.request.result import Result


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


class Clock(threading.local):
    """It stands still while this thread compiles or packs, so that a short job's tok/s says how fast it generates."""

    lost = 0.0  # seconds

    def now(self) -> float:
        return time.perf_counter() - self.lost

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = self.now()
        try:
            yield
        finally:
            self.lost = time.perf_counter() - began


CLOCK = Clock()


@contextmanager
def progress(
    total: int | None, seed: int | None, quiet: bool = False, way: str = ""
) -> Iterator[Callable[[list[Result]], None]]:
    """Gives a function to call with each prompt's results. Draws a bar on a terminal, and ends with a summary."""
    stats, began = Stats(), CLOCK.now()

    def tick(results: list[Result]) -> None:
        stats.count(results)
        stats.seconds = CLOCK.now() - began
        bar.set_postfix_str(f"{stats.tokens_per_second:.0f} tok/s", refresh=False)
        bar.update()

    with tqdm(total=total, unit="prompt", leave=False, smoothing=0, disable=quiet or None) as bar:
        yield tick
    stats.seed = seed
    if not quiet:
        print(f"{stats}, {way}" if way else stats, file=sys.stderr)


def collect(finished: Iterable[list[Result]], prompts: object, defaults: Request, quiet: bool) -> list[Result]:
    """Show the progress as each prompt's results come in, and put them in order."""
    everything = []
    with progress(len(prompts) if isinstance(prompts, Sized) else None, defaults.seed, quiet) as tick:
        for results in finished:
            everything += results
            tick(results)
    return sorted(everything, key=lambda result: (result.index, result.sample))
