"""Compile this folder's C for this CPU at first use, and keep the result for later runs."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from nanobatch.warn import warn

FOLDER = Path(__file__).parent
# -ffp-contract=off: a multiply and an add are fused only where the source says so, or compilers would round apart.
FLAGS = "-O2 -std=gnu11 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -fPIC"
THREAD_FUNCTIONS = ["torch_parallel_for", "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"]  # threads.c
AT_HWCAP = 16  # for getauxval: a bit for each of the CPU's features
REMEDIES = {
    "Darwin": "`xcode-select --install` installs the C compiler that they need",
    "Windows": "they are built for Linux and macOS, so use WSL, with gcc or clang as its C compiler",
    "Linux": "they need AVX2 or 64-bit ARM, and gcc or clang as a C compiler, such as from `apt install gcc`",
    "assembler": "the assembler is older than the compiler, so upgrade binutils or set NANOBATCH_CFLAGS=-march=haswell",
}


@cache
def library() -> ctypes.CDLL | None:
    """The kernels; or None, and then PyTorch does their work."""
    remedy = REMEDIES.get(platform.system(), REMEDIES["Linux"])
    try:
        return with_threads(build(os.environ.get("NANOBATCH_CFLAGS", "")))
    except subprocess.CalledProcessError as error:
        cause = next((line for line in error.stderr.splitlines() if "error" in line.lower()), f"{error.cmd[0]} failed")
        remedy = REMEDIES["assembler"] if "Assembler messages" in error.stderr else remedy
    except OSError as error:
        cause = str(error)
    warn(f"running on PyTorch alone, which is much slower than the CPU kernels: {remedy} ({cause})")
    return None


def cpu_flag(chosen: str) -> str:
    """Use all that this CPU can do, unless the user's own flags name one."""
    if "-march=" in chosen or "-mcpu=" in chosen:
        return ""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return "-march=native"
    # Apple's compiler aims at the M1 by itself, and its older releases refuse "native".
    return "" if platform.system() == "Darwin" else "-mcpu=native"


def cpu_features() -> list[str]:
    """What "native" means on this machine, as Linux tells it. Under an emulator, only AT_HWCAP is the guest's."""
    with suppress(OSError):
        lines = re.findall(r"^(?:flags|Features|CPU part)\s.*", Path("/proc/cpuinfo").read_text(), re.M)
        return [*sorted(set(lines)), str(ctypes.CDLL(None).getauxval(AT_HWCAP))]
    return [platform.node()]


def build(more_flags: str) -> ctypes.CDLL:
    if platform.system() == "Windows":  # MinGW's gcc does not align the stack for AVX, so its build would crash
        raise OSError("this is Windows")
    compiler = os.environ.get("CC") or "cc"
    command = f"{compiler} {FLAGS} {cpu_flag(compiler + more_flags)} {more_flags}"
    # The name tells unlike machines apart, so they may share one folder. Finding it takes no compiler.
    machine = platform.system(), platform.machine(), cpu_features() if "=native" in command else None
    sources = [path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr((sources, command, machine)).encode()).hexdigest()[:16]
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("NANOBATCH_CACHE") or f"{caches}/nanobatch")
    path = Path(folder, f"kernels-{key}.so").absolute()
    with suppress(OSError):  # not there yet, or damaged
        return ctypes.CDLL(str(path))

    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, path.name)
        arguments = [*shlex.split(command), "-shared", *map(str, sorted(FOLDER.glob("*.c"))), "-lm", "-o", str(built)]
        if subprocess.run(arguments, input=b"", capture_output=True).returncode:  # an assembler may not know AMX
            subprocess.run([*arguments, "-DNO_AMX"], input="", capture_output=True, errors="replace", check=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Several ranks may be at this. Each writes its own file, which takes the shared name only once it is whole.
            with tempfile.TemporaryDirectory(dir=path.parent) as own:
                os.replace(shutil.copy(built, own), path)
            return ctypes.CDLL(str(path))
        except OSError as error:
            kernels = ctypes.CDLL(str(built))
            warn(f"the kernels are compiled at every start ({error}); NANOBATCH_CACHE can name a folder for them")
            return kernels


def with_threads(kernels: ctypes.CDLL) -> ctypes.CDLL:
    """Give threads.c the ways to PyTorch's threads that this release of it has."""
    # On Linux and macOS, a look-up in a library goes on to those that it links to, whatever a wheel has named them.
    pytorch = ctypes.CDLL(torch._C.__file__)
    # The barrier needs all threads of a call to run at once, which OpenMP promises and a queue of tasks does not.
    names = THREAD_FUNCTIONS if "ATen parallel backend: OpenMP" in torch.__config__.parallel_info() else []
    found: list[ctypes.c_void_p | int | None]
    found = [ctypes.cast(getattr(pytorch, name, 0), ctypes.c_void_p).value for name in names]
    if not any(found[:2]):
        warn("this build of PyTorch has no OpenMP threads to share, so the CPU kernels run on one thread")
    (ctypes.c_void_p * len(found)).in_dll(kernels, "pytorch")[:] = found
    return kernels
