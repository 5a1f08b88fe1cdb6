"""A stand-in for the model, for tests of the command line. As a script it is the command, with this backend.

Its text shows what it was asked, seed included, and like the engine it finishes prompts out of order.
"""

import json
import os
import random
import re
import signal
import sys
from itertools import islice
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))

from nanobatch.jobs.cli import run_command
from nanobatch.jobs.job import Backend
from nanobatch.request.advice import warn_of_results
from nanobatch.request.result import Result


def answer(request):
    error = request.error or ("too long" if request.prompt == "FAIL" else None)
    if error:
        return [Result(request.index, sample, None, "error", error=error) for sample in range(request.n)]
    results = []
    for sample in range(request.n):
        draw = random.Random(f"{request.seed} {request.index} {sample}").random() if request.temperature else ""
        seed = request.seed if request.temperature else None
        results.append(Result(request.index, sample, f"<{request.prompt}>{draw}", "stop", [1], [2], 1, 1, seed=seed))
    return results


class FakeTokenizer:
    token_bytes, control = [b""] * 256, re.compile(r"<\|\w+\|>")

    def __init__(self, has_chat_template):
        self.has_chat_template = has_chat_template

    def render_chat(self, messages, **variables):
        return ""


class Fake:
    """Call it with flags to run the command. `before(request)` runs ahead of each answer, to make trouble."""

    def __init__(self, before=None, answer=answer, chat_model=False):
        self.before, self.answer, self.chat_model = before, answer, chat_model
        self.loads, self.requests, self.closed = [], [], False

    def __call__(self, *flags):
        return run_command([str(flag) for flag in flags], self.start)

    def start(self, name, **settings):
        self.loads.append({"name": name, **settings})
        arithmetic = {"auto": "int16", None: "float32"}.get(settings["quantize"], settings["quantize"])
        return Backend(FakeTokenizer(self.chat_model), self.run, self.stream, arithmetic=arithmetic)

    def run(self, requests):
        requests = iter(requests)
        try:
            while batch := list(islice(requests, 4)):
                for request in reversed(batch):
                    if self.before:
                        self.before(request)
                    self.requests.append(request)
                    results = self.answer(request)
                    warn_of_results(request, results, set())
                    yield results
        finally:
            self.closed = True

    def stream(self, request):
        [result] = self.answer(request)
        if result.error:
            raise ValueError(result.error)
        yield from result.text
        return [result]

    @property
    def indices(self):
        return sorted(request.index for request in self.requests)


def read_results(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def die_at(index):
    return lambda request: request.index == index and os.kill(os.getpid(), signal.SIGKILL)


def die_before_change(nth):
    """Kill this process before its nth call that changes a file or a folder."""

    def audit(event, arguments):
        nonlocal nth
        is_change = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[2] & os.O_CREAT)
        if is_change and (nth := nth - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


if __name__ == "__main__":
    sys.exit(Fake(before=die_at(int(os.environ.get("DIE_AT", -1))))(*sys.argv[1:]))
