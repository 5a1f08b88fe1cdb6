"""Run one library on prompts in a process of its own: python contenders.py NAME JOB.json REPORT.json

All get the same token ids and work in float32, greedily. Each function loads a model and returns `prompts -> texts`.
"""

import functools
import json
import sys
import time
from pathlib import Path

BEGAN = time.perf_counter()  # start-up includes importing torch

from measuring import peak_memory, timed  # noqa: E402

PADDED_BATCH = 64  # for the two loops that pad


def nanobatch(name, plain=False, **load_options):
    from generate import generate, generate_batch, load

    model, tokenizer = load(name, device="cpu", **load_options)
    loop = functools.partial(generate_batch, batch_size=PADDED_BATCH) if plain else generate
    return lambda prompts: [result.text for result in loop(model, tokenizer, prompts, chat=False, quiet=True)]


def peer_tokenizer(name):
    """tokenizer.json as it is, which AutoTokenizer does not always keep to."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(name, padding_side="left")


def ids_of(prompt, tokenizer):
    if "messages" in prompt:
        return tokenizer.apply_chat_template(prompt["messages"], add_generation_prompt=True, return_dict=False)
    return tokenizer.encode(prompt["prompt"])


def transformers(name):
    import torch
    from transformers import AutoModelForCausalLM

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), peer_tokenizer(name)
    tokenizer.pad_token_id = tokenizer.eos_token_id = model.config.eos_token_id

    def run_batch(ids, options):
        processors = []
        if "json_schema" in options:
            import xgrammar
            from xgrammar.contrib.hf import LogitsProcessor

            compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
            processors = [LogitsProcessor(compiler.compile_json_schema(options["json_schema"], any_whitespace=False))]
        inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        written = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=options["max_new_tokens"],
            stop_strings=options.get("stop"),
            tokenizer=tokenizer,
            logits_processor=processors,
            pad_token_id=tokenizer.pad_token_id,
        )
        texts = tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [text.partition(options["stop"][0])[0] if "stop" in options else text for text in texts]

    def run(prompts):
        by_length = sorted(enumerate(ids_of(prompt, tokenizer) for prompt in prompts), key=lambda pair: len(pair[1]))
        texts = {}
        for start in range(0, len(prompts), PADDED_BATCH):  # sorted, to pad as little as it can
            places, ids = zip(*by_length[start : start + PADDED_BATCH], strict=True)
            texts |= dict(zip(places, run_batch(list(ids), prompts[0]), strict=True))
        return [texts[place] for place in range(len(prompts))]

    return run


def vllm(name):
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammar = {"backend": "xgrammar", "disable_any_whitespace": True}
    engine = LLM(name, dtype="float32", max_model_len=1024, structured_outputs_config=grammar)
    tokenizer = peer_tokenizer(name)

    def run(prompts):
        first = prompts[0]
        settings = SamplingParams(temperature=0, max_tokens=first["max_new_tokens"], stop=first.get("stop"))
        if "json_schema" in first:
            settings.structured_outputs = StructuredOutputsParams(json=first["json_schema"])
        inputs = [{"prompt_token_ids": ids_of(prompt, tokenizer)} for prompt in prompts]
        return [answer.outputs[0].text for answer in engine.generate(inputs, settings, use_tqdm=False)]

    return run


CONTENDERS = {
    "nanobatch": nanobatch,
    "plain loop": functools.partial(nanobatch, plain=True),
    "transformers": transformers,
    "vLLM": vllm,
}

if __name__ == "__main__":
    contender, job_path, report_path = sys.argv[1:]
    job = json.loads(Path(job_path).read_text())
    run = CONTENDERS[contender](job["model"], **job["options"])
    run([{"prompt": f"Count to {i}", "max_new_tokens": 4} for i in range(4)])
    start_up = time.perf_counter() - BEGAN
    seconds, texts = timed(lambda: run(job["prompts"]))
    report = {"texts": texts, "seconds": seconds, "start_up": start_up, "peak": peak_memory()}
    Path(report_path).write_text(json.dumps(report))
