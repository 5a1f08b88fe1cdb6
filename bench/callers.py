"""Start-up, concurrent callers, samples and speculation, each against its yardstick: python bench/callers.py"""

import asyncio
import json
import subprocess
import sys
import warnings

from measuring import ROOT, common_flags, in_turns, publish, table, timed
from workloads import QUESTIONS, SMOLLM, asking

from nanobatch import Engine, generate, load

warnings.simplefilter("ignore")
flags = common_flags(__doc__).parse_args()
model, tokenizer = load(SMOLLM, flags.device, flags.dtype)


def run(prompts, **options):
    return generate(model, tokenizer, prompts, quiet=True, **options)


def first_result():
    def once():
        command = [sys.executable, ROOT / "generate.py", "--prompt", "What is the capital of France?", "--quiet"]
        with subprocess.Popen([*command, *sys.argv[1:]], stdout=subprocess.PIPE) as process:
            seconds, _ = timed(lambda: json.loads(process.stdout.readline()))
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return seconds

    seconds = sorted(once() for _ in range(5))
    yield "from the command to its first result", f"{seconds[2]:.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f})", "", ""


def gathered():
    prompts = [f"Fact number {i} about ducks is that" for i in range(100)]

    async def gather():
        with Engine(model, tokenizer) as engine:
            await asyncio.gather(*(engine.agenerate(prompt, max_new_tokens=16) for prompt in prompts))

    ours, call = in_turns(3, ours=lambda: asyncio.run(gather()), call=lambda: run(prompts, max_new_tokens=16)).values()
    yield (
        "100 prompts under `asyncio.gather`",
        f"{ours:.1f} s",
        f"one `generate` call: {call:.1f} s",
        f"{ours / call:.2f}",
    )


def samples():
    prompt = {"prompt_ids": tokenizer.encode(" ".join(QUESTIONS))[:600], "temperature": 1, "max_new_tokens": 1}
    many, one = in_turns(3, many=lambda: run(prompt, n=16), one=lambda: run(prompt)).values()
    yield "`n=16` on 600 tokens, to the first token", f"{many:.2f} s", f"`n=1`: {one:.2f} s", f"{many / one:.2f}"


def speculation():
    quoting = [asking(f"Repeat this text word for word:\n\n{question}", 64) for question in QUESTIONS[:3]]
    stories = [asking(f"Write a story about a {hero}.", 64) for hero in ("duck", "baker", "comet")]
    for case, prompts in {"repeating a text": quoting, "a story": stories}.items():

        def alone(prompts=prompts):
            return run(prompts, batch_size=1)

        def without():
            with model.embed.register_forward_pre_hook(lambda *_: None):  # any hook turns it off
                return alone()

        ours, plain = in_turns(3, ours=alone, plain=without).values()
        yield f"{case}, one row at a time", f"{ours:.2f} s", f"no speculation: {plain:.2f} s", f"{ours / plain:.2f}"


run("Warm up", max_new_tokens=2)
rows = [row for case in (first_result, gathered, samples, speculation) for row in case()]
publish("callers", table(["case", "measured", "yardstick", "ratio"], rows))
