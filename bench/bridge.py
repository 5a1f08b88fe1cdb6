"""transformers' modules under our engine, against the same model's own generate, on the chat workload.

    python bench/bridge.py [--model NAME ...] [--device cuda] [--dtype bfloat16] [--rounds N]

transformers gets all the prompts as one padded batch. Both are greedy, and share a process and one copy of the weights.
"""

import argparse
import os
import sys

import torch
from measuring import hardware, in_turns, table
from transformers import AutoModelForCausalLM
from workloads import SMOLLM, WORKLOADS

from nanobatch import generate, load

GRANITE = "ibm-granite/granite-4.0-350m"
KEEP_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(4 * 10**9))


def race(name, flags):
    hf = AutoModelForCausalLM.from_pretrained(name, dtype=flags.dtype).to(flags.device)
    model, tokenizer = load(hf)
    chats = WORKLOADS["chat"][1][: flags.prompts]
    prompts, ends = [tokenizer.encode_chat(chat["messages"]) for chat in chats], sorted(tokenizer.eos_ids)
    limit, written = flags.max_new_tokens or chats[0]["max_new_tokens"], {}

    def ours(limit=limit):
        results = generate(model, tokenizer, [{"prompt_ids": ids} for ids in prompts], max_new_tokens=limit, quiet=True)
        written["ours"] = [result.token_ids for result in results]

    def theirs(limit=limit):
        width = max(map(len, prompts))
        ids = torch.tensor([[ends[0]] * (width - len(p)) + p for p in prompts], device=flags.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=flags.device)
        options = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": ends, "pad_token_id": ends[0]}
        rows = hf.generate(ids, attention_mask=mask, max_new_tokens=limit, **options)[:, width:].tolist()
        written["theirs"] = [row[: next((i + 1 for i, t in enumerate(row) if t in ends), None)] for row in rows]

    ours(2), theirs(2)  # warm up
    seconds = in_turns(flags.rounds, ours=ours, theirs=theirs)
    rate = {side: sum(map(len, written[side])) / seconds[side] for side in seconds}
    equal = sum(a == b for a, b in zip(written["ours"], written["theirs"], strict=True))
    lead = rate["ours"] / rate["theirs"]
    return [name, f"{rate['ours']:.0f}", f"{rate['theirs']:.0f}", f"{lead:.2f}x", f"{equal}/{len(prompts)}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=[SMOLLM, GRANITE])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each, in turns; the median counts")
    parser.add_argument("--prompts", type=int, help="only the first few, for a quick try")
    parser.add_argument("--max-new-tokens", type=int, help="in place of the workload's, for a quick try")
    flags = parser.parse_args()
    if not KEEP_MEMORY.keys() <= os.environ.keys():  # transformers is faster when malloc keeps its memory
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
    header = ["model", "our engine, tok/s", "its own generate, tok/s", "our lead", "equal texts"]
    print(table(header, [race(name, flags) for name in flags.model]))
    print(f"\n{hardware(flags.device)}; {flags.dtype}; rounds: {flags.rounds}.")


if __name__ == "__main__":
    main()
