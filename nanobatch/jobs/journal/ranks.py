"""How the processes of one job (torchrun's ranks) work together, through a folder that all of them can see.

They synchronise once, before the work, and nobody waits after that: the last to finish merges the journals.
A job without torchrun is rank 0 of 1, and takes the same path.
"""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

MEETING_SECONDS = 600  # how much longer than another a rank may take to load the model


@dataclass(frozen=True)
class Rank:
    number: int = 0
    of: int = 1


def own_rank() -> Rank:
    number, of = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if number is None or of is None:
        return Rank()
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of)):
        raise ValueError(f"RANK={number} and WORLD_SIZE={of} name no rank; unset them, or let torchrun set them")
    return Rank(int(number), int(of))


def make_private(folder: Path) -> None:
    """The output may be for its owner alone, and then so must be the rows on their way to it."""
    folder.mkdir(exist_ok=True)
    with suppress(OSError):  # some file systems have no modes
        folder.chmod(folder.stat().st_mode & ~0o077)


def lock(folder: Path, first: bool) -> IO[bytes]:
    """Every rank holds a shared lock, which ends with its process. The first makes sure that nobody else has one."""
    path = folder / "lock"
    in_use = OSError(f"another job is using {folder}; wait for it to end, or choose another --output")
    if sys.platform == "win32":  # there, an open file cannot be removed, which makes it a lock
        if first:
            try:
                path.unlink(missing_ok=True)
            except PermissionError:
                raise in_use from None
        return path.open("a+b")
    file = path.open("a+b")
    try:
        if first:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.stat()  # a job that ended just now has taken the file with it
    except (BlockingIOError, FileNotFoundError):
        file.close()
        raise in_use from None
    except OSError:
        pass  # some cluster file systems have no locks; the job runs without this guard
    return file


def meet(folder: Path, rank: Rank, header: bytes) -> Path:
    """Get a new journal that begins with rank 0's header.

    This is a rendezvous through files: each rank creates an empty one with a random name, and rank 0 writes the
    header into it. So no file of an earlier run can be mistaken for this run's.
    """
    asking = folder / f"rank{rank.number}-{secrets.token_hex(4)}.waiting"
    journal = asking.with_suffix(".jsonl")
    try:
        if rank.number == 0:
            answer_all(folder, rank, asking, header)
        for _ in wait_for("rank 0"):
            if journal.exists():
                break
            make_private(folder)
            asking.touch()  # each time, as rank 0 begins by removing such files
    finally:
        asking.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()  # it is empty only if rank 0 never came
    return journal


def answer_all(folder: Path, rank: Rank, own: Path, header: bytes) -> None:
    running = folder / "running"
    running.mkdir(exist_ok=True)
    for stale in [*folder.glob("*.waiting"), *running.iterdir()]:
        stale.unlink(missing_ok=True)
    for _ in wait_for("the other ranks"):
        others = [next(folder.glob(f"rank{number}-*.waiting"), None) for number in range(1, rank.of)]
        if all(others):
            break
    asking = [own, *filter(None, others)]
    for path in asking:
        path.write_bytes(header)
        (running / path.stem).touch()
    for path in asking:
        path.rename(path.with_suffix(".jsonl"))  # so a journal is never seen with half a header


def wait_for(whom: str) -> Iterator[None]:
    """Loop over this to poll."""
    deadline = time.monotonic() + MEETING_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
    cure = "start every rank with torchrun, and put --output on a file system that they share"
    raise TimeoutError(f"heard nothing from {whom} in {MEETING_SECONDS} s; {cure}")


def leave(file: IO[bytes]) -> bool:
    """Mark this rank as finished, and say if it is the last. Only an empty folder can be removed, and only once."""
    file.close()  # other hosts see all of a file only once it is closed
    journal = Path(file.name)
    running = journal.parent / "running"
    (running / journal.stem).unlink()
    with suppress(OSError):
        running.rmdir()
        return True
    return False
