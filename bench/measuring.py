"""What the benchmarks share: the machine's limits, timing, and writing tables into docs/performance.md."""

import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # measure this checkout, whatever is installed


def timed(function):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def in_turns(rounds, **functions):
    """Each function's median seconds. They take turns, so that a machine whose speed drifts treats them alike."""
    seconds = [[timed(function)[0] for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(statistics.median, zip(*seconds, strict=True)), strict=True))


def matmul_rate():
    """float32 operations a second: the best of PyTorch's two matmul libraries on large square matrices."""
    a = torch.randn(1024, 1024)
    ways = [lambda: a @ a]
    if torch.backends.mkldnn.is_available():
        b = a.to_mkldnn()
        ways.append(lambda: torch.nn.functional.linear(b, b))
    return 2 * 1024**3 / min(timed(way)[0] for _ in range(40) for way in ways)


def bandwidth():
    """Bytes a second, reading a tensor that is far larger than the CPU's caches."""
    data = torch.ones(2**27)
    return data.nbytes / min(timed(data.sum)[0] for _ in range(20))


def peak_memory():
    """This process's largest resident size in GiB (Linux). Unlike ru_maxrss, it does not inherit its parent's."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(section, text):
    """Print the text, and put it between the section's markers in docs/performance.md."""
    print(text)
    page = ROOT / "docs/performance.md"
    before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {section} -->\n")
    _, end, after = rest.partition(f"<!-- /{section} -->")
    if not end:
        sys.exit(f"{page} has no markers for {section}")
    page.write_text(f"{before}{start}{text}\n{end}{after}", encoding="utf-8")
