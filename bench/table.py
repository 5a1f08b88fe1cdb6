"""nanobatch, its plain loop, transformers and vLLM on the four workloads: python bench/table.py [--rounds N]

vLLM takes part if VLLM_PYTHON names an interpreter that has it (docs/performance.md says how to make one).
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, hardware, publish, table
from workloads import WORKLOADS

from checkpoint import find_checkpoint
from tokenizer import load_tokenizer

# The peers are faster when malloc keeps its memory. nanobatch runs as a user would start it.
FOR_PEERS = {
    "MALLOC_MMAP_THRESHOLD_": str(4 * 10**9),
    "MALLOC_TRIM_THRESHOLD_": str(4 * 10**9),
    "VLLM_CPU_KVCACHE_SPACE": "4",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{os.cpu_count() - 1}",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def measure(contender, model, prompts, **options):
    """One run's report: texts, seconds, start_up, peak, and `rate`, in tokens of its texts a second."""
    python = os.environ["VLLM_PYTHON"] if contender == "vLLM" else sys.executable
    environment = os.environ | (FOR_PEERS if contender in ("vLLM", "transformers") else {})
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job.json"), Path(folder, "report.json")
        job.write_text(json.dumps({"model": model, "prompts": prompts, "options": options}))
        command = [python, ROOT / "bench/contenders.py", contender, job, answer]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{contender} failed:\n{process.stderr}")
        report = json.loads(answer.read_text())
    tokenizer = load_tokenizer(find_checkpoint(model))
    report["rate"] = sum(len(tokenizer.encode(text)) for text in report["texts"]) / report["seconds"]
    print(f"{contender} {options or ''}: {report['seconds']:.1f} s, {report['rate']:.0f} tok/s", file=sys.stderr)
    return report


def medians(reports):
    figures = ("seconds", "start_up", "peak", "rate")
    return reports[0] | {name: statistics.median(report[name] for report in reports) for name in figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="runs of each contender, in turns; the median counts")
    rounds = parser.parse_args().rounds
    contenders = ["nanobatch", *["vLLM"] * ("VLLM_PYTHON" in os.environ), "plain loop", "transformers"]
    rows = []
    for workload, (model, prompts) in WORKLOADS.items():
        runs = [[measure(contender, model, prompts) for contender in contenders] for _ in range(rounds)]
        reports = [medians(own) for own in zip(*runs, strict=True)]
        for contender, report in zip(contenders, reports, strict=True):
            equal = sum(a == b for a, b in zip(report["texts"], reports[0]["texts"], strict=True))
            speed = [f"{report['seconds']:.1f}", f"{report['rate']:.0f}", f"{reports[0]['rate'] / report['rate']:.2f}x"]
            costs = [f"{report['start_up']:.0f}", f"{report['peak']:.1f}"]
            rows.append([workload, contender, *speed, f"{equal}/{len(prompts)}", *costs])
    header = ["job", "library", "seconds", "tok/s", "our lead", "texts equal to ours", "start-up (s)", "peak (GiB)"]
    publish("table", f"{table(header, rows)}\n\n{hardware()}; rounds: {rounds}.")


if __name__ == "__main__":
    main()
