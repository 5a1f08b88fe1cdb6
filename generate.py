"""Batched text generation: python generate.py --prompts file.txt

Start here, then read kvcache.py, model.py, tokenizer.py and constrain.py. These five files are a whole program.
Where nanobatch/ is beside them, the command runs its faster loop instead; --reference runs this one.

Shapes: B rows in the batch, T tokens fed in a step, V tokens in the vocabulary.
"""

import argparse
import json
import math
import sys
from collections.abc import Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from constrain import FSM
from kvcache import KVCache
from model import Transformer, from_pretrained
from tokenizer import Tokenizer, load_tokenizer, one_line

# ------------------------------------------------------------------------------------------------------- the loop


@torch.no_grad()
def generate_tokens(
    model: Transformer,
    prompts: list[list[int]],
    eos_ids: Collection[int],
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_k: int = 0,
    seeds: Sequence[Any] | None = None,  # one for each row
    fsm: FSM | None = None,
    vocab_size: int | None = None,  # the tokenizer's: a model's head is often padded with ids that stand for no text
) -> list[list[int]]:
    """The new tokens for each prompt, up to and including EOS (end of sequence).

               prefill        decode, one token a step
    ids        .   .  Hi      !     .     .     "." is padding. This row writes "!" and EOS,
    positions -1  -1   0      1    -1    -1     and then waits
    ids       The sky is     blue  and   the    while this one runs on to its length limit.
    positions  0   1   2      3     4     5
    """
    limits = [min(max_new_tokens, model.config.context_length - len(prompt)) for prompt in prompts]
    # Each row has its own random numbers, so its text does not depend on the rest of the batch.
    rngs = [np.random.default_rng(seed) for seed in seeds or [None] * len(prompts)]
    states = [fsm.start] * len(prompts) if fsm else []
    outputs: list[list[int]] = [[] for _ in prompts]
    done = [limit <= 0 for limit in limits]

    cache = KVCache()
    ids, positions = pad_left(prompts, model.device)  # each (B, T)
    while not all(done):
        # The first step (prefill) feeds whole prompts. Later steps (decode) feed one token for each row,
        # because the KV cache holds all that attention needs from the earlier ones.
        logits = model(ids, positions=positions, attend=cache.step(positions), keep=slice(-1, None))  # (B, 1, V)
        logits = logits[:, 0, :vocab_size].float().cpu()  # (B, V)
        ids = ids[:, -1:].clone()  # (B, 1), to be filled with the new tokens
        positions = positions[:, -1:] + 1  # (B, 1)
        for row, output in enumerate(outputs):
            if not done[row]:
                if fsm:  # a token that would break the regex gets probability 0
                    logits[row, ~fsm.mask(states[row], logits.shape[1])] = -math.inf
                token = sample(logits[row], temperature, top_k, rngs[row])
                output.append(token)
                ids[row] = token
                done[row] = token in eos_ids or len(output) == limits[row]
                if fsm and not done[row]:
                    states[row] = fsm.advance(states[row], token)
            if done[row]:  # a finished row stays in the batch, as padding
                positions[row] = -1
    return outputs


def pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and positions, each (B, T). Left padding puts every row's last token in the last column."""
    width = max(map(len, prompts), default=0)
    # Position -1 hides a token from attention, so any id will do for padding.
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    positions = [[-1] * (width - len(prompt)) + list(range(len(prompt))) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)


def sample(logits: Tensor, temperature: float, top_k: int, rng: np.random.Generator) -> int:
    """One token from logits (V,). Temperature 0 is greedy decoding."""
    if not logits.max() > -math.inf:
        raise ValueError("no token is possible: the logits are NaN, or no token fits the regex")
    if temperature == 0:
        return int(logits.argmax())
    if 0 < top_k < len(logits):
        kth_best = logits.topk(top_k).values[-1]
        logits = logits.masked_fill(logits < kth_best, -math.inf)
    # The Gumbel-max trick: this argmax is a draw from softmax(logits / temperature).
    return int(np.argmax(logits.numpy() + temperature * rng.gumbel(size=len(logits))))


# ----------------------------------------------------------------------------------------------- the command line


def parse_args(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Complete each line of a file; print JSON Lines.", allow_abbrev=False)
    parser.add_argument("--prompts", type=Path, help="a text file with one prompt on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0, help="sample among this many tokens; 0 is all")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--regex", help="the whole completion must match this")
    parser.add_argument("--no-chat", action="store_true", help="skip the model's chat template")
    parser.add_argument("--reference", action="store_true", help="run these five files even if nanobatch/ is there")
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        raise ValueError(f"the five reference files lack {' '.join(unknown)}; --reference --help lists their flags")
    if args.prompts is None or args.prompts.suffix.lower() in (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet"):
        raise ValueError("the five reference files need --prompts FILE, a text file with one prompt on each line")
    for name, least in {"batch_size": 1, "max_new_tokens": 0, "temperature": 0, "top_k": 0, "seed": 0}.items():
        if not least <= (getattr(args, name) or 0) < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a number from {least} up")
    return args


def find_model(name: str) -> Path:
    """`name` itself if it is a folder, or else the Hub's copy, which is downloaded once."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    except Exception as error:  # its HTTP client has errors of its own
        raise OSError(f"{name} is no folder, and cannot be downloaded: {one_line(error):.200}") from error


def encode(tokenizer: Tokenizer, text: str, chat: bool) -> list[int]:
    if chat and tokenizer.has_chat_template:
        return tokenizer.encode_chat([{"role": "user", "content": text}])
    return tokenizer.encode(text)


def run(args: argparse.Namespace) -> None:
    lines = args.prompts.read_text(encoding="utf-8-sig").split("\n")
    texts = [line.rstrip() for line in lines if line.strip()]
    folder = find_model(args.model)
    model = from_pretrained(folder, args.device)
    tokenizer = load_tokenizer(folder)
    fsm = None if args.regex is None else FSM(args.regex, tokenizer.token_bytes, tokenizer.eos_ids)
    seeds = np.random.SeedSequence(args.seed).spawn(len(texts))
    prompts = [encode(tokenizer, text, chat=not args.no_chat) for text in texts]
    for index, prompt in enumerate(prompts):
        if len(prompt) >= model.config.context_length:
            raise ValueError(f"prompt {index} has {len(prompt)} tokens, and the context {model.config.context_length}")

    for start in range(0, len(prompts), args.batch_size):
        batch = slice(start, start + args.batch_size)
        options = args.max_new_tokens, args.temperature, args.top_k, seeds[batch], fsm, len(tokenizer.token_bytes)
        outputs = generate_tokens(model, prompts[batch], tokenizer.eos_ids, *options)
        for index, output in enumerate(outputs, start):
            reason = "stop" if output and output[-1] in tokenizer.eos_ids else "length"
            result = {"index": index, "input": texts[index], "text": tokenizer.decode(output), "finish_reason": reason}
            print(json.dumps(result), flush=True)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if Path(__file__).with_name("nanobatch").is_dir() and "--reference" not in argv:
        from nanobatch.cli import main as full_command

        return full_command(argv)
    try:
        run(parse_args(argv))
    except (OSError, ValueError) as error:  # a fault in the input needs no traceback
        print(f"error: {one_line(error)}", file=sys.stderr)
        return 2
    return 0


def __getattr__(name: str) -> Any:
    """`from generate import load, generate` gives the package's functions, which are imported at that moment."""
    if name not in ("load", "generate", "score", "save", "generate_batch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("nanobatch"), name)


if __name__ == "__main__":
    sys.exit(main())
