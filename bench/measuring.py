"""What the benchmarks share: the machine's limits, timing, and writing tables into docs/performance.md."""

import argparse
import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # measure this checkout, whatever is installed
QUANTIZE = ["int16", "int8", "int4"]


def common_flags(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    return parser


def timed(function):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def in_turns(rounds, **functions):
    """Each function's median seconds. They take turns, so that a machine whose speed drifts treats them alike."""
    seconds = [[timed(function)[0] for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(statistics.median, zip(*seconds, strict=True)), strict=True))


def matmul_rate(device, dtype):
    """Operations a second on large square matrices. On a CPU, the best of PyTorch's two libraries and our kernel."""
    size = 1024 if device == "cpu" else 8192
    a = torch.randn(size, size, device=device, dtype=dtype)
    ways = [lambda: (a @ a)[0, 0].item()]
    if device == "cpu" and dtype == torch.float32:
        from nanobatch.kernels import bindings as kernels
        from nanobatch.kernels import build
        from nanobatch.kernels.packed import packed_linear

        if torch.backends.mkldnn.is_available():
            b = a.to_mkldnn()
            ways.append(lambda: torch.nn.functional.linear(b, b))
        if build.library():
            packed, out = packed_linear(torch.nn.Linear(size, size)), torch.empty_like(a)
            ways.append(lambda: kernels.run_linear(packed, a, out=out))
    return 2 * size**3 / min(timed(way)[0] for _ in range(40) for way in ways)


def bandwidth(device):
    """Bytes a second, reading a tensor that is far larger than the caches."""
    from nanobatch.kernels.memory import uninitialised

    data = uninitialised((2**27,), torch.float32, device).fill_(1)  # on huge pages, as the weights are
    return data.nbytes / min(timed(lambda: data.sum().item())[0] for _ in range(20))


def peak_memory(process="self"):
    """A process's largest resident size in GiB (Linux). Unlike ru_maxrss, it does not inherit its parent's."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 2**20


def hardware(device="cpu"):
    if device != "cpu":
        return f"{torch.cuda.get_device_name(device) if 'cuda' in device else device}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )


def table(header, rows):
    first, *rest = ("| " + " | ".join(map(str, line)) + " |" for line in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def is_for_docs():
    return not any(argument.startswith("-") for argument in sys.argv[1:])


def publish(section, text, device="cpu"):
    """Print the text. If the script was given no flags, put it between the section's markers in docs/performance.md."""
    print(f"{text}\n\n{hardware(device)}\n")
    if not is_for_docs():
        return
    page = ROOT / "docs/performance.md"
    before, start, rest = page.read_text(encoding="utf-8").partition(f"<!-- {section} -->\n")
    _, end, after = rest.partition(f"<!-- /{section} -->")
    if not end:
        sys.exit(f"{page} has no markers for {section}")
    page.write_text(f"{before}{start}{text}\n{end}{after}", encoding="utf-8")
