"""nanobatch against its peers: python bench/table.py [--jobs chat ...] [--against vLLM ...] [--device cuda]

OpenVINO needs OPENVINO_PYTHON, vLLM needs VLLM_PYTHON, and llama.cpp needs LLAMA_BIN and LLAMA_SOURCE: see
docs/performance.md. "floats" is nanobatch without --quantize.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import QUANTIZE, ROOT, common_flags, hardware, table
from workloads import LLAMA_SLOTS, SMOLLM, WORKLOADS

from nanobatch.checkpoint import find_checkpoint
from nanobatch.tokenizer import load_tokenizer

PYTHONS = {"OpenVINO": "OPENVINO_PYTHON", "vLLM": "VLLM_PYTHON"}  # each has an environment of its own
PEERS = [*PYTHONS, "llama.cpp", "transformers", "floats", "no compiler", "plain loop"]
# The peers are faster when malloc keeps its memory. nanobatch runs as a user would start it.
FOR_PEERS = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * 10**9),
    "MALLOC_TRIM_THRESHOLD_": str(4 * 10**9),
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{os.cpu_count() - 1}",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "CI": "true",  # or OpenVINO would send telemetry
}


def measure(contender, model, workloads, device="cpu", dtype="float32", quantize=None, first=None, tokens=None):
    """For each job a report: texts, seconds, start_up, peak, and `rate`, in tokens of its texts a second."""
    if contender != "vLLM" and len(workloads) > 1:  # a process for each job; but vLLM takes minutes to start
        return [measure(contender, model, [one], device, dtype, quantize, first, tokens)[0] for one in workloads]
    if quantize == "int16" and contender != "nanobatch":  # its rivals are others' 16-bit weights
        quantize = None
    elif quantize == "int16":  # --dtype is then for them
        dtype = "float32"
    python = os.environ[PYTHONS[contender]] if contender in PYTHONS else sys.executable
    environment = os.environ | (FOR_PEERS if contender in (*PYTHONS, "transformers") else {})
    with tempfile.TemporaryDirectory() as folder:
        order, answer = Path(folder, "order.json"), Path(folder, "reports.json")
        options = {"device": device, "dtype": dtype, "quantize": quantize}
        sizes = {"first": first, "tokens": tokens}
        order.write_text(json.dumps({"model": model, "workloads": workloads, "options": options, "sizes": sizes}))
        command = [python, ROOT / "bench/contenders.py", contender, order, answer]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{contender} failed:\n{process.stderr}")
        reports = json.loads(answer.read_text())
    tokenizer = load_tokenizer(find_checkpoint(model))
    for workload, report in zip(workloads, reports, strict=True):
        report["rate"] = sum(len(tokenizer.encode(text)) for text in report["texts"]) / report["seconds"]
        print(f"{workload}, {contender}: {report['seconds']:.1f} s, {report['rate']:.0f} tok/s", file=sys.stderr)
    return reports


def save(model, quantize, folder):
    target = Path(folder, Path(model).name)
    flags = ["--model", model, "--save", target, *(["--quantize", quantize] if quantize else [])]
    subprocess.run([sys.executable, ROOT / "generate.py", *flags], check=True)
    return str(target)


def medians(reports):
    figures = ("seconds", "start_up", "peak", "rate")
    return reports[0] | {name: statistics.median(report[name] for report in reports) for name in figures}


def lines(workload, reports):
    ours = reports["nanobatch"]
    for contender, report in reports.items():
        equal = sum(a == b for a, b in zip(report["texts"], ours["texts"], strict=True))
        speed = [f"{report['seconds']:.1f}", f"{report['rate']:.0f}", f"{ours['rate'] / report['rate']:.2f}x"]
        costs = [f"{report['start_up']:.1f}", f"{report['peak']:.1f}"]
        yield [workload, contender, *speed, f"{equal}/{len(ours['texts'])}", *costs]


def main():
    at_hand = [peer for peer, needs in (PYTHONS | {"llama.cpp": "LLAMA_BIN"}).items() if needs in os.environ]
    parser = common_flags(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--against", nargs="*", choices=PEERS, default=[*at_hand, "transformers"])
    parser.add_argument("--model", default=SMOLLM, help="in place of SmolLM2-135M")
    parser.add_argument("--quantize", choices=QUANTIZE, help="int8 and int4 are for OpenVINO and llama.cpp too")
    parser.add_argument("--saved", action="store_true", help="nanobatch loads what its --save has written")
    parser.add_argument("--first", type=int, help="only so many of each job's prompts")
    parser.add_argument("--tokens", type=int, help="another max_new_tokens")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each contender, in turns; the median counts")
    flags = parser.parse_args()

    runs = {job: {} for job in flags.jobs}
    models = {job: flags.model if WORKLOADS[job][0] == SMOLLM else WORKLOADS[job][0] for job in flags.jobs}
    scratch = tempfile.TemporaryDirectory()
    saved = {model: save(model, flags.quantize, scratch.name) for model in {*models.values()} if flags.saved}
    for model in [*dict.fromkeys(models.values())] * flags.rounds:
        for contender in ["nanobatch", *flags.against]:
            jobs = [job for job in runs if models[job] == model and (contender != "llama.cpp" or job in LLAMA_SLOTS)]
            name, quantize = (saved[model], None) if saved and contender == "nanobatch" else (model, flags.quantize)
            settings = flags.device, flags.dtype, quantize, flags.first, flags.tokens
            reports = jobs and measure(contender, name, jobs, *settings)
            for job, report in zip(jobs, reports, strict=True):
                runs[job].setdefault(contender, []).append(report)
    rows = [line for job in runs for line in lines(job, {name: medians(own) for name, own in runs[job].items()})]
    header = ["job", "library", "seconds", "tok/s", "our lead", "texts equal to ours", "start-up (s)", "peak (GiB)"]
    print(f"{table(header, rows)}\n\n{hardware(flags.device)}; rounds: {flags.rounds}.")


if __name__ == "__main__":
    main()
