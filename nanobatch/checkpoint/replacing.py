"""Replacing the checkpoint in a folder, so that whenever the process dies, the old one or the new one is whole.

The new files are written into a hidden folder. One rename, to FINISHED, is the moment from which they count. Then they
move into place; and if that is cut short, whoever opens the folder next completes it. A lock on the folder makes that
move wait for other savers, and for those who are loading.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from nanobatch.checkpoint.files import ADAPTER_CONFIG, PACKED_FILE, TEMPLATE_FILES, TEMPLATES, uninterrupted

FINISHED = ".nanobatch-saved"
FIRST = "tokenizer.json"  # every save has one, and moves it first
# What an earlier checkpoint in the folder may have left, and which would be read along with the new one.
STALE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors", PACKED_FILE)
STALE_TOKENIZER = ("special_tokens_map.json", *TEMPLATE_FILES, f"{TEMPLATES}/*.jinja")


@contextmanager
def replacing(folder: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Gives an empty folder to write into, which `check` may refuse. Files that are no part of a checkpoint stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        for name in files_in(new):
            with (new / name).open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new names without their data
        with locked(folder, shared=False):
            finish_saving(folder)
            check(new)
            with uninterrupted():
                os.replace(new, folder / FINISHED)
                finish_saving(folder)


@contextmanager
def kept_whole(name: str | Path) -> Iterator[None]:
    """While a folder is read, `save` waits. Other programs do not, so what they change meanwhile is an error."""
    folder = Path(name).expanduser()
    if not name or not folder.is_dir():
        yield
        return
    with locked(folder, shared=True):
        finish_saving(folder)
        paths = [path for pattern in ("config.json", "*.safetensors", "*_model*.bin") for path in folder.glob(pattern)]
        before = list(map(stamp, paths))
        try:
            yield
        finally:
            if before != list(map(stamp, paths)):
                raise OSError(f"{folder} was written to while it was being read; load it again")


def stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


@contextmanager
def locked(folder: Path, shared: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # some network file systems have no locks
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would go on holding it
        yield


def finish_saving(folder: Path) -> None:
    """Several loaders may be at this, so a file that has gone is no error."""
    finished = folder / FINISHED
    names = sorted(files_in(finished), key=lambda name: name != FIRST)
    if FIRST in names:  # nothing has moved yet, so all that is in the folder is old
        for path in stale_files(folder, names):
            path.unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)  # PEFT saves further adapters in folders of their own
        with suppress(FileNotFoundError):
            os.replace(finished / name, folder / name)
    shutil.rmtree(finished, ignore_errors=True)


def stale_files(folder: Path, new_names: list[str]) -> Iterator[Path]:
    patterns = STALE_TOKENIZER + (() if ADAPTER_CONFIG in new_names else STALE_WEIGHTS)
    return (path for pattern in patterns for path in folder.glob(pattern) if path.name not in new_names)


def files_in(folder: Path) -> list[str]:
    return [os.path.relpath(Path(parent, name), folder) for parent, _, names in os.walk(folder) for name in names]
