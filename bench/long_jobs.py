"""Time and memory against the number of rows, and the cache under a budget: python bench/long_jobs.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, publish, table, timed

from engine import paged
from generate import generate, load

MODEL = "EleutherAI/pythia-70m"
BUDGET = 128 * 2**20
COMMAND = "from measuring import peak_memory; from generate import main; assert main() == 0; print(peak_memory())"


def job(n_rows):
    with tempfile.TemporaryDirectory() as folder:
        prompts, output = Path(folder, "prompts.txt"), Path(folder, "results.jsonl")
        prompts.write_text("".join(f"{10_000 + i} ducks are\n" for i in range(n_rows)))
        flags = ["--model", MODEL, "--device", "cpu", "--prompts", prompts, "--output", output, "--max-new-tokens", "3"]
        command = [sys.executable, "-c", COMMAND, *flags]
        seconds, process = timed(lambda: subprocess.run(command, cwd=ROOT / "bench", capture_output=True, check=True))
        assert len(output.read_bytes().splitlines()) == n_rows
    return seconds, float(process.stdout)


def largest_cache(max_memory):
    """The most that the cache's tensors took, on 45 prompts of 20 tokens and 5 of 2,000."""
    sizes, resize = [], paged.PagedCache.resize

    def noting(cache, n_pages):
        resize(cache, n_pages)
        sizes.append(sum(layer.nbytes for layer in cache.layers))

    prompts = [{"prompt_ids": list(range(100 + i, 100 + i + (20 if i % 10 else 2000)))} for i in range(50)]
    paged.PagedCache.resize = noting
    results = generate(*load(MODEL, device="cpu"), prompts, max_new_tokens=16, max_memory=max_memory, quiet=True)
    paged.PagedCache.resize = resize
    assert not any(result.error for result in results)
    return max(sizes) / 2**20


(small_time, small_peak), (large_time, large_peak) = job(2_000), job(20_000)
rows = [
    ["seconds, with start-up", f"{small_time:.0f}", f"{large_time:.0f}", f"{large_time / small_time:.2f}"],
    ["peak (GiB)", f"{small_peak:.2f}", f"{large_peak:.2f}", f"{large_peak / small_peak:.2f}"],
]
budget = (
    f"On a mix of 20-token and 2,000-token prompts, the cache reserved {largest_cache(None):.0f} MiB without a budget, "
    f"and {largest_cache(BUDGET):.1f} MiB under one of {BUDGET >> 20} MiB."
)
publish("long_jobs", f"{table(['', '2,000 rows', '20,000 rows', 'ratio'], rows)}\n\n{budget}")
