"""The full command line: a job (jobs/), or a server (serve/)."""

from library.loading import load
from library.plain import run_plain


def main(argv: list[str]) -> int:
    """Returns the exit status. Each folder is imported only when it is used, so the other may be deleted."""
    if argv[:1] == ["serve"]:
        from serve.command import run_server

        return run_server(argv[1:], load)
    from jobs.backend import starter
    from jobs.cli import run_command

    return run_command(argv, starter(load, run_plain))
