"""Is the engine right on this GPU, and how fast is it? Prints a report to paste into a bug.

    python bench/gpu.py [--device mps] [--dtype float16] [--shapes 1b]

It needs no network, as the weights are random, and ends within eight minutes. Each shape runs in a process of its
own, so that a crash or a hang becomes a line of the report. The exit status is 1 if anything has failed.
"""

import argparse
import gc
import importlib.metadata
import importlib.util
import platform
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import tokenizers
import torch
from measuring import timed

from model import FAMILIES, Transformer, make_config
from nanobatch import Engine, generate_batch
from nanobatch.checkpoint.devices import native_dtype, parse_devices, parse_dtype
from nanobatch.engine.attention import FLASH_PAGE
from nanobatch.engine.runner import Runner
from nanobatch.kernels.memory import free_memory, is_out_of_memory
from tokenizer import Tokenizer

LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0, "rms_norm_eps": 1e-5}
KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "1b": ("Llama-3.2-1B", (128256, 2048, 8192, 16, 32, 8, True)),
    "8b": ("Llama-3.1-8B", (128256, 4096, 14336, 32, 32, 8, False)),
    "tiny": ("A tiny Llama", (512, 64, 128, 2, 4, 2, True)),
}
LENGTHS = [2100, 1, 700, 20, 250, 7, 257, 100]  # long beside short; one crosses into a new page as it decodes
JOBS = {"one prompt": ([128], 64), "64 prompts": (range(16, 272, 4), 64), "a long prompt": ([4000], 16)}
WORKING_MEMORY = 1.35  # times the weights
START_UP = 20  # seconds allowed for this process's own imports


# ------------------------------------------------------------------------------------------------- random models


def random_weights(model, device, dtype):
    """Each layer keeps the size of its input, so the logits depend on the whole context and stay within float16."""
    tied = model.config.tied
    model.to(dtype).to_empty(device=device).requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5) if weight.dim() == 2 else weight.fill_(1)
    if tied:
        model.head.weight = model.embed.weight
    return model.eval()


def made_up_tokenizer(size):
    """A token for every id, and no EOS."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + [f"t{i}" for i in range(256, size)]
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    splitter.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(splitter.to_str(), {})


def random_ids(lengths, vocab_size):
    return [random.choices(range(vocab_size), k=length) for length in lengths]


def release_memory(device):
    gc.collect()
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


# ----------------------------------------------------------------------------------------------------- the check


def in_float32(model):
    """While this is open the model computes in float32. It widens one part at a time, so that an 8B model fits."""
    dtype, hooks = model.norm.weight.dtype, ExitStack()
    for part in model.embed, *model.blocks, model.norm, model.head:
        hooks.enter_context(part.register_forward_pre_hook(lambda module, _: (module.float(), None)[1]))
        hooks.enter_context(part.register_forward_hook(lambda module, *_: (module.to(dtype), None)[1]))
    return hooks


def repeating(result):
    """A row that writes the tokens of this result again, and reports the model's own log-probabilities of them."""

    def force(row, logits):
        logits[result.token_ids[row.n_new]] += 1000
        return logits

    return {"prompt_ids": result.prompt_ids, "max_new_tokens": len(result.token_ids), "logits_processor": force}


def in_order(engine, rows, **options):
    results = sorted((result for [result] in engine.run(rows, **options)), key=lambda result: result.index)
    if failed := [result for result in results if result.error]:
        raise RuntimeError(f"a row of {len(failed[0].prompt_ids)} tokens failed: {failed[0].error}")
    return results


def check(model, tokenizer):
    """Hold each row's log-probabilities to the float32 plain loop's. True if the engine is as near as rounding lets."""
    prompts = random_ids(LENGTHS, model.config.vocab_size)
    rows = [{"prompt_ids": ids, "max_new_tokens": 6 + i} for i, ids in enumerate(prompts)]
    with Engine(model, tokenizer) as engine:
        runs = {"all rows at once": in_order(engine, rows, logprobs=0)}
        rows = [repeating(result) for result in runs["all rows at once"]]
        runs["from cached prefixes"] = in_order(engine, rows, logprobs=0)
    for batch_size in 1, 2:  # few rows are where an attention kernel splits its work; at 2, prompts join decoding rows
        with Engine(model, tokenizer, batch_size) as engine:
            runs[f"batch size {batch_size}"] = in_order(engine, rows, logprobs=0)

    def plain_loop():
        by_length = sorted(rows, key=lambda row: len(row["prompt_ids"]))  # for less padding
        results = generate_batch(model, tokenizer, by_length, batch_size=2, logprobs=0, quiet=True)
        return {len(result.prompt_ids): torch.tensor(result.logprobs) for result in results}

    rounded = plain_loop()
    with in_float32(model):
        exact = plain_loop()
    rounding = max(float((rounded[length] - exact[length]).abs().mean()) for length in LENGTHS)
    limit, all_right = min(4 * rounding + 0.01, 1), True
    print(f"Mean error of a log-probability in the worst row. The plain loop has {rounding:.4f}; limit {limit:.4f}.\n")
    print("| engine | error | in the row of | verdict |\n|---|---|---|---|")
    for name, results in runs.items():
        errors = torch.stack([(torch.tensor(r.logprobs) - exact[len(r.prompt_ids)]).abs().mean() for r in results])
        is_right = bool(errors.max() <= limit)  # a NaN is not
        print(f"| {name} | {errors.max():.4f} | {LENGTHS[errors.argmax()]} tokens | {'ok' if is_right else 'WRONG'} |")
        all_right &= is_right
    return all_right


# ---------------------------------------------------------------------------------------------------- the timing


def time_jobs(name, run, vocab_size):
    """One line of the table. run(prompts, n) writes n tokens for each, and returns once they are on the host."""
    print(f"| {name} |", end="")
    for lengths, n_new in JOBS.values():
        try:
            run(random_ids(lengths, vocab_size), 2)  # to warm up; other ids, or the prefix cache would have them
            seconds, _ = timed(partial(run, random_ids(lengths, vocab_size), n_new))
            print(f" {len(lengths) * n_new / seconds:.0f} |", end="")
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            print(" out of memory |", end="")
    print()


def run_engine(engine, prompts, n_new):
    in_order(engine, [{"prompt_ids": ids} for ids in prompts], max_new_tokens=n_new)


def run_transformers(model, prompts, n_new):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=n_new, pad_token_id=0).tolist()


def transformers_model(raw, device, dtype):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw, eos_token_id=None), dtype=dtype).eval()


# ---------------------------------------------------------------------------------------------------- the report


def attention_of(model):
    runner = Runner(model)
    if runner.has_kernels:
        return "the CPU kernels"
    return "FlashAttention over pages" if runner.layout.size == FLASH_PAGE else "gathered into padded batches"


def report_shape(shape, device, dtype):
    """True if the check has passed, or cannot run for lack of memory."""
    raw = LLAMA | dict(zip(KEYS, SHAPES[shape][1], strict=True))
    with torch.device("meta"):
        model = Transformer(make_config(raw, FAMILIES["llama"]))
    needed = WORKING_MEMORY * dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    if needed > (free := free_memory(device)):
        print(f"Skipped: it needs {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} GiB are free.")
        return True
    model, tokenizer = random_weights(model, device, dtype), made_up_tokenizer(raw["vocab_size"])
    print(f"Attention: {attention_of(model)}.\n")
    is_right = check(model, tokenizer)
    release_memory(device)

    print(f"\n| new tokens a second, with prefill | {' | '.join(JOBS)} |\n|---|{'---|' * len(JOBS)}")
    with Engine(model, tokenizer) as engine:
        time_jobs("nanobatch", partial(run_engine, engine), raw["vocab_size"])
    del model, engine
    release_memory(device)
    if importlib.util.find_spec("transformers"):
        time_jobs("transformers", partial(run_transformers, transformers_model(raw, device, dtype)), raw["vocab_size"])
    return is_right


def describe(device, dtype):
    lines = [f"{platform.platform()}, Python {platform.python_version()}", f"{device}, {dtype}"]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        lines[1] += f": {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
        lines[1] += (
            f", {gpu.multi_processor_count} SMs, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    lines.append(f"torch {torch.__version__}")
    for package in "nanobatch", "transformers":
        with suppress(importlib.metadata.PackageNotFoundError):
            lines[2] += f", {package} {importlib.metadata.version(package)}"
    return "\n".join(f"- {line}" for line in lines)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="mps" if torch.backends.mps.is_available() else "cuda")
    parser.add_argument("--dtype", help="by default bfloat16, or float16 on a GPU without it")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument("--seconds", type=float, default=480 - START_UP, help="for all shapes together")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args(argv)
    deadline = time.monotonic() + flags.seconds
    try:
        [device] = parse_devices(flags.device)
        dtype = parse_dtype(flags.dtype) if flags.dtype else native_dtype(torch.bfloat16, device, "llama")
    except ValueError as error:
        parser.error(str(error))
    if flags.child:
        random.seed(0)
        return 0 if report_shape(flags.shapes[0], device, dtype) else 1

    print(f"## nanobatch on random weights\n\n{describe(device, dtype)}")
    all_right = True
    for done, shape in enumerate(flags.shapes):
        print(f"\n### {SHAPES[shape][0]}\n", flush=True)
        command = [
            sys.executable,
            "-u",
            __file__,
            "--child",
            f"--shapes={shape}",
            f"--device={device}",
            f"--dtype={dtype}",
        ]
        seconds = (deadline - time.monotonic()) / (len(flags.shapes) - done)
        try:
            status = subprocess.run(command, stderr=subprocess.STDOUT, timeout=seconds).returncode
            ending = f"**Failed**, with exit status {status}." if status else ""
        except subprocess.TimeoutExpired:
            ending = f"**Stopped** after {seconds:.0f} s; `--seconds` allows more."
        if ending:
            print(f"\n\n{ending}")
            all_right = False
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
