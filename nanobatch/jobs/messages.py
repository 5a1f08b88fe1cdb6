"""The command's words on stderr: notes, warnings, and why it stopped, with what to do next. Each is one line."""

import errno
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

from tqdm import tqdm

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these instead of showing them


def say(message: str) -> None:
    """One line on stderr, above the progress bar."""
    with suppress(OSError):  # stderr may be on the same full disk or closed pipe
        tqdm.write(printable(" ".join(message.splitlines())) + "\n", file=sys.stderr, end="")


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def exit_status(command: Callable[[], int]) -> int:
    """Run it. A fault that the user can fix is one line on stderr, never a traceback."""
    signals: list[int] = []
    try:
        with one_line_warnings(), interruptible(signals):
            return command()
    except SystemExit as exit:  # after --help
        return int(exit.code or 0)
    except BaseException as error:
        if signals or isinstance(error, KeyboardInterrupt):  # an interrupted library may raise anything
            status, cause = 128 + (signals[0] if signals else signal.SIGINT), "interrupted"
        elif isinstance(error, BrokenPipeError):
            status, cause = 141, "stopped, because the reader of the results closed the pipe"
        elif isinstance(error, ValueError | OSError):
            status, cause = 2, f"error: {cause_of(error)}"
        else:
            raise
        say("; ".join([cause, *notes_of(error)]))
        return status


def cause_of(error: Exception) -> str:
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error)
    cause = error.strerror
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = "the disk is full; free some space"
    elif error.errno == errno.EFBIG:
        cause = "a file has reached the size limit of its file system, or of ulimit -f; make room for more"
    return f"{error.filename}: {cause}" if error.filename else cause


def notes_of(error: BaseException | None) -> list[str]:
    """With those of earlier errors: on a full disk, closing a file fails once more, and would hide them."""
    return [] if error is None else list(dict.fromkeys(notes_of(error.__context__) + getattr(error, "__notes__", [])))


@contextmanager
def advice(message: str) -> Iterator[None]:
    """Say this too, whatever stops the job in here."""
    try:
        yield
    except BaseException as error:
        error.add_note(message)
        raise


@contextmanager
def one_line_warnings() -> Iterator[None]:
    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        say(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)  # by default, Python keeps the text of every one in memory
        warnings.showwarning = show
        yield


@contextmanager
def interruptible(signals: list[int]) -> Iterator[None]:
    """Note each Ctrl-C in `signals`. Schedulers and torchrun stop a job with SIGTERM, and it ends as cleanly."""

    def interrupt(number: int, frame: Any) -> NoReturn:
        signals.append(number)
        raise KeyboardInterrupt

    def send_again(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finaliser or a weak reference's callback, and the job would go on."""
        if signals and dropped.exc_type is KeyboardInterrupt:
            later = threading.Timer(0.1, signal.raise_signal, [signals[-1]])  # or it would be raised in this hook
            stack.callback(later.cancel)
            later.start()
        else:
            usual_hook(dropped)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
            usual_hook, sys.unraisablehook = sys.unraisablehook, send_again
            stack.callback(setattr, sys, "unraisablehook", usual_hook)
        yield
