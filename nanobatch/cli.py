"""The full command line: a job (jobs/), or a server (serve/)."""

import sys

from nanobatch.jobs.backend import start
from nanobatch.jobs.cli import run_command
from nanobatch.serve.command import run_server


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if "--reference" in argv:
        sys.exit("error: --reference is a flag of generate.py, in a copy of the source")
    return run_server(argv[1:]) if argv[:1] == ["serve"] else run_command(argv, start)
