"""Each feature against its yardstick: python bench/features.py [batch_size] [callers] [harness]

With no flag, it writes its tables into docs/performance.md.
"""

import asyncio
import json
import logging
import runpy
import subprocess
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import torch
from measuring import QUANTIZE, ROOT, bandwidth, common_flags, in_turns, is_for_docs, matmul_rate, publish, table, timed
from workloads import GSM8K, QUESTIONS, SMOLLM, SMOLLM_360M, WORKLOADS, asking

from nanobatch import Engine, generate, load
from nanobatch.checkpoint.reader import empty_model


def amount(full, quick=2):
    return quick if flags.quick else full


@cache
def loaded(name=SMOLLM):
    pair = load(name, flags.device, flags.dtype, flags.quantize, trainable=False, quiet=True)
    generate(*pair, "Warm up", max_new_tokens=2, quiet=True)
    return pair


def run(prompts, name=SMOLLM, **options):
    return generate(*loaded(name), prompts, quiet=True, **options)


def without_speculation(prompts, name=SMOLLM, **options):
    with loaded(name)[0].embed.register_forward_pre_hook(lambda *_: None):  # any hook turns it off
        return run(prompts, name, **options)


def model_flags():
    return [
        "--device",
        flags.device,
        "--dtype",
        flags.dtype,
        *(["--quantize", flags.quantize] if flags.quantize else []),
    ]


# ------------------------------------------------------------------------------------------------------- batch size


def batch_size():
    """tok/s against batch size, beside the machine's limit."""
    sizes, dtype = [2**i for i in range(amount(8))], getattr(torch, flags.dtype)
    rates, limits = {}, [(matmul_rate(flags.device, dtype), bandwidth(flags.device))]
    for name in amount([SMOLLM, SMOLLM_360M], [SMOLLM]):
        rates[name] = [decoding_rate(name, size) for size in sizes]
        limits.append((matmul_rate(flags.device, dtype), bandwidth(flags.device)))
    flops, bytes_a_second = map(max, zip(*limits, strict=True))
    weight_bytes = {"int8": 1, "int4": 0.5}.get(flags.quantize, 2 if flags.device == "cpu" else dtype.itemsize)

    rows, curves = [], {}
    for name, own in rates.items():
        label, config = name.split("-")[1], loaded(name)[0].config
        count = sum(weight.numel() for weight in empty_model(config).parameters())
        # A step reads each weight once, and multiplies and adds it once for each row.
        limit = [size / max(weight_bytes * count / bytes_a_second, 2 * count * size / flops) for size in sizes]
        curves[label] = own, limit
        rows.append([f"{label}, tok/s", *(f"{value:.0f}" for value in own)])
        rows.append(["share of the limit", *(f"{a / b:.0%}" for a, b in zip(own, limit, strict=True))])
    if is_for_docs():
        drawn(sizes, curves).savefig(ROOT / "docs/img/batch_size.png", dpi=110)
    machine = f"multiplies at {flops / 1e9:.0f} GFLOP/s and reads memory at {bytes_a_second / 1e9:.0f} GB/s"
    return f"{table(['rows', *sizes], rows)}\n\nThe machine {machine}."


def decoding_rate(name, size):
    """Speculation would beat the limit on text that repeats itself."""
    prompts = [{"prompt_ids": [1000 + i]} for i in range(size)]  # so short that decoding is all the work
    job = partial(without_speculation, prompts, name, max_new_tokens=amount(32), ignore_eos=True, batch_size=size)
    loaded(name)
    return size * amount(32) / min(timed(job)[0] for _ in range(3 if size < 32 else 1))


def drawn(sizes, curves):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for label, (rates, limit) in curves.items():
        [line] = axes.plot(sizes, rates, "o-", label=f"SmolLM2-{label}")
        axes.plot(sizes, limit, "--", color=line.get_color(), alpha=0.5, label="the machine's limit for it")
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, map(str, sizes))
    axes.set(xlabel="rows in the batch", ylabel="tokens a second", ylim=0, title="Decoding in float32 on two CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


# ---------------------------------------------------------------------------------------------------------- callers


def callers():
    loaded()
    cases = first_result, gathered, samples, speculation, steering, programs, long_job
    return table(["case", "measured", "yardstick", "ratio"], [row for case in cases for row in case()])


def against(case, ours, yardstick, theirs):
    measured, other = in_turns(amount(3, 1), ours=ours, theirs=theirs).values()
    return case, f"{measured:.3g} s", f"{yardstick}: {other:.3g} s", f"{measured / other:.2f}"


def first_result():
    def once():
        command = [sys.executable, ROOT / "generate.py", "--prompt", "What is the capital of France?", "--quiet"]
        with subprocess.Popen([*command, *model_flags()], stdout=subprocess.PIPE) as process:
            seconds, _ = timed(lambda: json.loads(process.stdout.readline()))
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return seconds

    seconds = sorted(once() for _ in range(amount(5, 1)))
    measured = f"{seconds[len(seconds) // 2]:.1f} s ({seconds[0]:.1f} to {seconds[-1]:.1f})"
    yield "from the command to its first result", measured, "", ""


def gathered():
    prompts = [f"Fact number {i} about ducks is that" for i in range(amount(100))]

    async def gather():
        with Engine(*loaded()) as engine:
            await asyncio.gather(*(engine.agenerate(prompt, max_new_tokens=16) for prompt in prompts))

    case = f"{len(prompts)} prompts under `asyncio.gather`"
    yield against(case, lambda: asyncio.run(gather()), "one call", partial(run, prompts, max_new_tokens=16))


def samples():
    ids = loaded()[1].encode(" ".join(QUESTIONS))[: amount(600)]
    job = partial(run, {"prompt_ids": ids, "temperature": 1, "max_new_tokens": 1})
    yield against(f"`n=16` on {len(ids)} tokens, to the first token", partial(job, n=16), "`n=1`", job)


def speculation():
    quoting = [asking(f"Repeat this text word for word:\n\n{question}", amount(64)) for question in QUESTIONS[:3]]
    stories = [asking(f"Write a story about a {hero}.", amount(64)) for hero in ("duck", "baker", "comet")]
    for case, prompts in {"repeating a text": quoting, "a story": stories}.items():
        ours, plain = (partial(way, prompts, batch_size=1) for way in (run, without_speculation))
        yield against(f"{case}, one row at a time", ours, "no speculation", plain)


def steering():
    def adding(vector):
        return lambda row, positions, hidden: hidden + vector.to(hidden)

    config, generator = loaded()[0].config, torch.Generator().manual_seed(0)
    plain = [row | {"max_new_tokens": amount(128), "ignore_eos": True} for row in WORKLOADS["chat"][1][: amount(64)]]
    vectors = torch.randn(len(plain), config.width, generator=generator).to(flags.device)
    steered = [row | {"hooks": {config.n_layers // 2: adding(v)}} for row, v in zip(plain, vectors, strict=True)]
    case = f"{len(plain)} rows of {amount(128)} tokens, each with a hook at one layer"
    yield against(case, partial(run, steered), "no hooks", partial(run, plain))


def programs():
    """A token is new if no other step has it behind the same tokens: these are the nodes of a trie."""
    example, nodes, n_sent = runpy.run_path(str(ROOT / "examples/programs.py")), {}, 0

    class Recording(Engine):
        async def agenerate(self, prompt, **options):
            nonlocal n_sent
            [result] = await super().agenerate(prompt, **options)
            node = -1
            for token in result.prompt_ids + result.token_ids[:-1]:  # the last is never fed
                node, n_sent = nodes.setdefault((node, token), len(nodes)), n_sent + 1
            return [result]

    with Recording(*loaded()) as engine:
        asyncio.run(example["triage_all"](engine, example["REVIEWS"][: amount(200)]))
        computed = engine._scheduler.tokens_computed
    case = f"examples/programs.py, whose steps hold {n_sent:,} tokens"
    yield case, f"{computed:,} computed", f"new: {len(nodes):,}", f"{computed / len(nodes):.2f}"


def long_job():
    program = "import measuring; from nanobatch.cli import main; assert main() == 0; print(measuring.peak_memory())"

    def job(n_rows):
        with tempfile.TemporaryDirectory() as folder:
            prompts, output = Path(folder, "prompts.txt"), Path(folder, "results.jsonl")
            prompts.write_text("".join(f"{10_000 + i} ducks are\n" for i in range(n_rows)))
            command = [sys.executable, "-c", program, "--model", "EleutherAI/pythia-70m", *model_flags()]
            command += ["--prompts", prompts, "--output", output, "--max-new-tokens", "3"]
            seconds, done = timed(lambda: subprocess.run(command, cwd=ROOT / "bench", capture_output=True, check=True))
            assert len(output.read_bytes().splitlines()) == n_rows
        return seconds, float(done.stdout)

    n_rows = amount(2_000)
    (seconds, peak), (small_seconds, small_peak) = job(10 * n_rows), job(n_rows)
    yardstick = f"{n_rows:,} rows: {small_seconds:.0f} s"
    yield f"a job of {10 * n_rows:,} rows", f"{seconds:.0f} s", yardstick, f"{seconds / small_seconds:.2f}"
    yield "its peak", f"{peak:.2f} GiB", f"{small_peak:.2f} GiB", f"{peak / small_peak:.2f}"


# -------------------------------------------------------------------------------------------- lm-evaluation-harness


def harness():
    """NanobatchLM against the harness's transformers back end, on the same requests."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    from nanobatch.serve.harness import NanobatchLM

    logging.disable(logging.WARNING)
    ours = NanobatchLM(SMOLLM, device=flags.device, dtype=flags.dtype, quantize=flags.quantize)
    # AutoTokenizer departs from this model's tokenizer.json on spaces before a digit, so hf would score other tokens.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    theirs = HFLM(SMOLLM, tokenizer=tokenizer, device=flags.device, dtype=flags.dtype)
    for lm in ours, theirs:
        lm.generate_until([Instance("generate_until", {}, ("Warm up", {"max_gen_toks": 2}), 0)], disable_tqdm=True)

    rows = []
    for name, kind, arguments, batch_sizes in harness_cases(amount(32, 1)):
        requests = [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]
        seconds, answers = timed(partial(getattr(ours, kind), requests, disable_tqdm=True))
        runs = []
        for size in batch_sizes:
            theirs.batch_size_per_gpu = size
            runs.append((*timed(partial(getattr(theirs, kind), requests, disable_tqdm=True)), size))
        best, expected, size = min(runs)
        hf = f"{best:.1f} s (batch {size})"
        rows.append((name, f"{seconds:.1f} s", hf, f"{best / seconds:.1f}×", agreement(answers, expected)))
    return table(["requests", "nanobatch", "hf", "speed", "agreement"], rows)


def harness_cases(count):
    """Each one's name, its kind of request, its requests, and the batch sizes of which transformers gets its best."""
    topics = ["money and prices", "time and speed", "food and cooking", "something else"]
    asked = [f"Question: {question}\n" for question in QUESTIONS[:count]]
    phrases = [(f"{question}This is about", f" {topic}") for question in asked for topic in topics]
    yield "four phrases to choose from", "loglikelihood", phrases, (8, 32)

    forms = {"user": "Question: {content}\n", "assistant": "Answer: {content}\n\n"}
    shots = "".join(forms[turn["role"]].format(**turn) for turn in GSM8K["shots"])
    menu = "".join(f"{letter}. {topic}\n" for letter, topic in zip("ABCD", topics, strict=True))
    letters = [(f"{shots}{question}{menu}Topic:", f" {letter}") for question in asked for letter in "ABCD"]
    yield "four letters, behind the same worked examples", "loglikelihood", letters, (1, 4)

    texts = [("\n\n".join(QUESTIONS[4 * i : 4 * i + 4]),) for i in range(count)]
    yield "perplexity of texts of four questions", "loglikelihood_rolling", texts, (1, 8)

    answers = [(f"{question}Answer:", {"until": ["Question:"], "max_gen_toks": amount(64)}) for question in asked]
    yield f"answers of up to {amount(64)} tokens", "generate_until", answers, (16, 32)


def agreement(ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    if isinstance(ours[0], str):
        return f"{sum(a == b for a, b in pairs)} of {len(pairs)} texts equal"
    gaps = [abs(a[0] - b[0]) if isinstance(a, tuple) else abs(a - b) for a, b in pairs]
    return f"log-likelihoods within {max(gaps):.0e}"


if __name__ == "__main__":
    sections = {section.__name__: section for section in (batch_size, callers, harness)}
    parser = common_flags(__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    parser.add_argument("--quantize", choices=QUANTIZE)
    parser.add_argument("--quick", action="store_true", help="tiny jobs, only to see that it runs")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(sections)}")
    warnings.simplefilter("ignore")
    for name in flags.sections or sections:
        publish(name, sections[name](), flags.device)
