"""One prompt, concurrent callers, n samples and a schema, each against its yardstick: python bench/callers.py"""

import asyncio
import json
import subprocess
import sys
import warnings

import pydantic
from measuring import ROOT, in_turns, publish, table, timed
from table import measure, medians
from workloads import QUESTIONS, SMOLLM, WORKLOADS

from engine import Engine
from generate import generate, load

warnings.simplefilter("ignore")
model, tokenizer = load(SMOLLM, device="cpu")


class Tweet(pydantic.BaseModel):
    tweet: str
    tweet_quality_reasoning: str
    rating_1_to_9: float
    sounds_awkward: bool
    is_about_ai: bool
    is_about_climate_change: bool
    list_of_topics: list


def run(prompts, **options):
    return generate(model, tokenizer, prompts, quiet=True, **options)


def first_result():
    def once():
        command = [sys.executable, ROOT / "generate.py", "--prompt", "What is the capital of France?", "--quiet"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            seconds, _ = timed(lambda: json.loads(process.stdout.readline()))
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return seconds

    seconds = sorted(once() for _ in range(9))
    yield "from the command to its first result", f"{seconds[4]:.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f})", "", ""


def one_prompt():
    name, prompts = WORKLOADS["chat"]
    runs = [[measure(library, name, prompts[:1]) for library in ("nanobatch", "transformers")] for _ in range(3)]
    ours, theirs = (medians(reports)["rate"] for reports in zip(*runs, strict=True))
    yield "one chat prompt alone", f"{ours:.0f} tok/s", f"transformers: {theirs:.0f} tok/s", f"{ours / theirs:.2f}"


def gathered():
    prompts = [f"Fact number {i} about ducks is that" for i in range(100)]

    async def gather():
        with Engine(model, tokenizer) as engine:
            await asyncio.gather(*(engine.agenerate(prompt, max_new_tokens=16) for prompt in prompts))

    seconds = in_turns(5, ours=lambda: asyncio.run(gather()), call=lambda: run(prompts, max_new_tokens=16))
    seconds["loop"], _ = timed(lambda: [run(prompt, max_new_tokens=16) for prompt in prompts])
    for yardstick, words in (("call", "one `generate` call"), ("loop", "a loop of calls")):
        ours, theirs = seconds["ours"], seconds[yardstick]
        yield "100 prompts under `asyncio.gather`", f"{ours:.1f} s", f"{words}: {theirs:.1f} s", f"{ours / theirs:.2f}"


def samples():
    prompt = {"prompt_ids": tokenizer.encode(" ".join(QUESTIONS))[:600], "temperature": 1, "max_new_tokens": 1}
    many, one = in_turns(5, many=lambda: run(prompt, n=16), one=lambda: run(prompt)).values()
    yield "`n=16` on 600 tokens, to the first token", f"{many:.2f} s", f"`n=1`: {one:.2f} s", f"{many / one:.2f}"


def tweets():
    prompts = [f"Write tweet number {i} about AI and the climate, and rate it, as JSON." for i in range(16)]
    options = {"chat": True, "temperature": 0.7, "top_p": 0.95, "top_k": 40, "seed": 0}

    def rate(**more):
        seconds, results = timed(lambda: run(prompts, **options, **more))
        for result in results if "json_schema" in more else []:
            Tweet.model_validate_json(result.text)
        return sum(result.completion_tokens for result in results) / seconds

    runs = [(rate(json_schema=Tweet, max_new_tokens=96), rate(max_new_tokens=96)) for _ in range(3)]
    ours, free = (sorted(rates)[1] for rates in zip(*runs, strict=True))
    yield (
        "16 tweets to a Pydantic model, 96 tokens",
        f"{ours:.0f} tok/s",
        f"free: {free:.0f} tok/s",
        f"{ours / free:.2f}",
    )
    yield "the same, up to 1,024 tokens", f"{rate(json_schema=Tweet, max_new_tokens=1024):.0f} tok/s", "", ""


run("Warm up", max_new_tokens=2)
rows = [row for case in (first_result, one_prompt, gathered, samples, tweets) for row in case()]
publish("callers", table(["case", "measured", "yardstick", "ratio"], rows))
