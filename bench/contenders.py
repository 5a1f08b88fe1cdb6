"""Run one library on some jobs in a process of its own: python contenders.py NAME ORDER.json REPORTS.json

All get the same token ids and work greedily. Each function loads a model and returns `prompts -> texts`.
"""

import atexit
import functools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

BEGAN = time.perf_counter()  # start-up includes importing torch

from measuring import ROOT, peak_memory, timed  # noqa: E402
from workloads import LLAMA_SLOTS, play  # noqa: E402

PADDED_BATCH = 64  # for the two loops that pad
GGUF_KINDS = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}
GGUF_FOLDER, OPENVINO_FOLDER = ROOT / "build/gguf", ROOT / "build/openvino"  # converted once, as their users would
OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
PROMPT_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"


def context():
    """What the peers reserve for a row."""
    return 8192 if "long" in order["workloads"] else 1024


def nanobatch(name, device, dtype, quantize):
    from nanobatch import Engine, load

    engine = Engine(*load(name, device, dtype, quantize, trainable=False), quiet=True)

    def run(prompts):
        results = sorted((first for [first] in engine.run(prompts)), key=lambda result: result.index)
        if error := next((result.error for result in results if result.error), None):
            sys.exit(error)
        return [result.text for result in results]

    return run


def without_compiler(*arguments, **options):
    os.environ["CC"] = "false"
    return nanobatch(*arguments, **options)


def in_floats(name, device, dtype, quantize):
    return nanobatch(name, device, dtype, None)


def plain_loop(name, device, dtype, quantize):
    from nanobatch import generate_batch, load

    loop = functools.partial(generate_batch, *load(name, device, dtype, quantize), batch_size=PADDED_BATCH, quiet=True)
    return lambda prompts: [result.text for result in loop(prompts)]


def peer_tokenizer(name):
    """tokenizer.json as it is, which AutoTokenizer does not always keep to."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(name, padding_side="left")


def ids_of(prompt, tokenizer):
    if "messages" in prompt:
        return tokenizer.apply_chat_template(prompt["messages"], add_generation_prompt=True, return_dict=False)
    return tokenizer.encode(prompt["prompt"])


def transformers(name, device, dtype, quantize):
    from transformers import AutoModelForCausalLM

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device), peer_tokenizer(name)
    tokenizer.pad_token_id = tokenizer.eos_token_id = model.config.eos_token_id

    def run_batch(ids, options):
        processors = []
        if "json_schema" in options:
            import xgrammar
            from xgrammar.contrib.hf import LogitsProcessor

            compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
            processors = [LogitsProcessor(compiler.compile_json_schema(options["json_schema"], any_whitespace=False))]
        inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(device)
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


def vllm(name, device, dtype, quantize):
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammar = {"backend": "xgrammar", "disable_any_whitespace": True}
    engine = LLM(name, dtype=dtype, max_model_len=context(), structured_outputs_config=grammar)
    tokenizer = peer_tokenizer(name)

    def run(prompts):
        first = prompts[0]
        settings = SamplingParams(temperature=0, max_tokens=first["max_new_tokens"], stop=first.get("stop"))
        if "json_schema" in first:
            settings.structured_outputs = StructuredOutputsParams(json=first["json_schema"])
        inputs = [{"prompt_token_ids": ids_of(prompt, tokenizer)} for prompt in prompts]
        return [answer.outputs[0].text for answer in engine.generate(inputs, settings, use_tqdm=False)]

    run.forget = engine.reset_prefix_cache
    return run


def openvino_folder(name, quantize):
    weights = quantize or "fp16"
    folder = OPENVINO_FOLDER / f"{Path(name).name}.{weights}"
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        exporter = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
        flags = ["--model", name, "--task", "text-generation-with-past", "--weight-format", weights]
        subprocess.run([*exporter, *flags, unfinished], check=True)
        unfinished.rename(folder)
    return folder


def openvino(name, device, dtype, quantize):
    """OpenVINO GenAI's continuous batching, with its prefix cache on."""
    import numpy as np
    import openvino_genai as genai
    from openvino import Tensor

    converting, folder = timed(lambda: openvino_folder(name, quantize))
    tokenizer, scheduler = peer_tokenizer(name), genai.SchedulerConfig()
    scheduler.cache_size = 4  # GB, like vLLM's
    scheduler.enable_prefix_caching = True
    properties = {"INFERENCE_NUM_THREADS": os.cpu_count()}
    if quantize is None:  # left alone, it keeps keys and values in 8 bits, and computes in bfloat16 where it can
        properties |= {"KV_CACHE_PRECISION": "f16", "INFERENCE_PRECISION_HINT": OPENVINO_TYPES[dtype]}
    pipeline = genai.ContinuousBatchingPipeline(str(folder), scheduler, device.upper(), properties)

    def run(prompts):
        first, eos = prompts[0], pipeline.get_config().eos_token_id
        settings = genai.GenerationConfig(max_new_tokens=first["max_new_tokens"], eos_token_id=eos)
        settings.stop_strings = set(first.get("stop", ()))
        if "json_schema" in first:
            settings.structured_output_config = genai.StructuredOutputConfig(
                json_schema=json.dumps(first["json_schema"])
            )
        inputs = [Tensor(np.array([ids_of(prompt, tokenizer)], np.int64)) for prompt in prompts]
        answers = pipeline.generate(inputs, [settings] * len(inputs))
        return tokenizer.batch_decode([answer.m_generation_ids[0] for answer in answers], skip_special_tokens=True)

    run.began = BEGAN + converting
    return run


def gguf_file(name, quantize):
    from huggingface_hub import snapshot_download

    halves, weights = (GGUF_FOLDER / f"{Path(name).name}.{kind}.gguf" for kind in ("F16", GGUF_KINDS[quantize]))
    GGUF_FOLDER.mkdir(parents=True, exist_ok=True)
    if not halves.exists():
        checkpoint = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
        converter = Path(os.environ["LLAMA_SOURCE"], "convert_hf_to_gguf.py")
        subprocess.run([sys.executable, converter, checkpoint, "--outtype", "f16", "--outfile", halves], check=True)
    if not weights.exists():
        quantizer = Path(os.environ["LLAMA_BIN"], "llama-quantize")
        subprocess.run([quantizer, halves, weights, GGUF_KINDS[quantize]], check=True)
    return weights


def llama_cpp(name, device, dtype, quantize):
    """Its server, with a slot for each row. With one slot it speculates, as we do."""
    weights, tokenizer = gguf_file(name, quantize), peer_tokenizer(name)
    slots = min(LLAMA_SLOTS[order["workloads"][0]], order["sizes"]["first"] or PADDED_BATCH)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --parallel {slots} --ctx-size {context() * slots}"
    flags += f" --threads {os.cpu_count()} {PROMPT_LOOKUP if slots == 1 else ''}"
    began = time.perf_counter()
    server = subprocess.Popen([Path(os.environ["LLAMA_BIN"], "llama-server"), "--model", weights, *flags.split()])
    atexit.register(server.kill)

    def ask(path, body=None):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())

    while server.poll() is None:
        with suppress(OSError):
            if ask("/health").get("status") == "ok":
                break
        time.sleep(0.1)

    def complete(prompt):
        body = {"prompt": ids_of(prompt, tokenizer), "n_predict": prompt["max_new_tokens"]}
        return ask("/completion", body | {"temperature": 0, "top_k": 1, "samplers": ["top_k"]})["content"]

    def run(prompts):
        with ThreadPoolExecutor(slots) as pool:
            return list(pool.map(complete, prompts))

    run.began, run.process = began, server.pid
    return run


CONTENDERS = {
    "nanobatch": nanobatch,
    "floats": in_floats,
    "no compiler": without_compiler,
    "plain loop": plain_loop,
    "transformers": transformers,
    "vLLM": vllm,
    "OpenVINO": openvino,
    "llama.cpp": llama_cpp,
}

if __name__ == "__main__":
    contender, order_path, reports_path = sys.argv[1:]
    order = json.loads(Path(order_path).read_text())
    run = CONTENDERS[contender](order["model"], **order["options"])
    run([{"prompt": f"Count to {i}", "max_new_tokens": 4} for i in range(4)])
    start_up, reports = time.perf_counter() - getattr(run, "began", BEGAN), []
    for workload in order["workloads"]:
        seconds, texts = timed(functools.partial(play, workload, run, **order["sizes"]))
        peak = peak_memory(getattr(run, "process", "self"))
        reports.append({"texts": texts, "seconds": seconds, "start_up": start_up, "peak": peak})
        getattr(run, "forget", lambda: None)()  # no job gains from the one before it
    Path(reports_path).write_text(json.dumps(reports))
