"""The server against `generate`, and its memory over many requests: python bench/server.py

The clients run on the same cores as the server, so they are bare sockets that cost little.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from measuring import ROOT, publish, table, timed
from workloads import QUESTIONS, SMOLLM

from nanobatch import generate, load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=SMOLLM)
parser.add_argument("--clients", type=int, default=200)
parser.add_argument("--tokens", type=int, default=64, help="the limit of each answer")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--requests", type=int, default=10_000, help="for the memory")
flags = parser.parse_args()


def asking(text, limit, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": limit, "temperature": 0, **fields}


@contextmanager
def serving():
    """A fresh server, so that no run finds its prompts in the prefix cache."""
    command = [sys.executable, ROOT / "generate.py", "serve", "--model", flags.model, "--port", "0", "--device", "cpu"]
    command += ["--dtype", "float32"]  # as `load` gives it, so that the texts can be equal
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r":(\d+)/v1$", line)))
            ask_all(port, [asking("Warm up", 2)])
            yield port, process.pid
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


def ask_all(port, bodies):
    """Each answer's text and number of tokens. A request that is lost or refused raises."""
    answers, waiting = [None] * len(bodies), iter(enumerate(bodies))

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        for place, body in waiting:
            data = json.dumps(body).encode()
            writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n" % len(data))
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            if body.get("stream"):
                events = re.findall(rb"data: (\{.*)\n", await reader.readuntil(b"\r\n0\r\n\r\n"))
                *chunks, reply = map(json.loads, events)
                text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            else:
                reply = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
                text = reply["choices"][0]["message"]["content"]
            answers[place] = text, reply["usage"]["completion_tokens"]
        writer.close()

    async def main():
        await asyncio.gather(*(client() for _ in range(min(flags.clients, len(bodies)))))

    asyncio.run(main())
    return answers


STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def speed():
    model, tokenizer = load(flags.model, device="cpu")
    generate(model, tokenizer, asking("Warm up", 2), quiet=True)
    bodies = [asking(f"{i}. {QUESTIONS[i % len(QUESTIONS)]}", flags.tokens) for i in range(flags.clients)]
    ways = {"whole replies": {}, "streams": STREAM}
    rates, same = {way: [] for way in ["`generate`", *ways]}, dict.fromkeys(ways, 0)
    for _ in range(flags.rounds):
        seconds, results = timed(lambda: generate(model, tokenizer, bodies, quiet=True))
        rates["`generate`"].append(sum(result.completion_tokens for result in results) / seconds)
        for way, fields in ways.items():
            with serving() as (port, _):
                seconds, answers = timed(lambda: ask_all(port, [body | fields for body in bodies]))  # noqa: B023
            rates[way].append(sum(count for _, count in answers) / seconds)
            same[way] += sum(text == result.text for (text, _), result in zip(answers, results, strict=True))
    rates = {way: statistics.median(own) for way, own in rates.items()}
    yield "`generate`", f"{rates['`generate`']:.0f}", "", ""
    for way in ways:
        share, texts = rates[way] / rates["`generate`"], f"{same[way]} of {flags.rounds * flags.clients}"
        yield f"{flags.clients} clients, {way}", f"{rates[way]:.0f}", f"{share:.0%}", texts


def memory():
    """The server's resident size after each fifth of the requests. All differ; a third stream, a third choose."""
    kinds = [{}, STREAM, {"choices": ["yes", "no"]}]
    bodies = [asking(f"Is {i} even?", 4, **kinds[i % 3]) for i in range(flags.requests)]
    fifth = flags.requests // 5
    with serving() as (port, pid):
        for end in range(fifth, flags.requests + 1, fifth):
            ask_all(port, bodies[end - fifth : end])
            yield end, int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


parts = [table(["caller", "tok/s", "of `generate`", "texts equal to `generate`'s"], speed())] if flags.rounds else []
if flags.requests:
    (early, before), *_, (late, after) = memory()
    parts.append(f"Its memory is {before} MiB after {early:,} requests, and {after} MiB after {late:,}.")
publish("server", "\n\n".join(parts))
