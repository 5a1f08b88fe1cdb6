"""Warnings that point at the user's own line."""

import sys
import warnings
from pathlib import Path


def warn(message: str) -> None:
    """Warn from the line in the user's code that called us."""
    package, frame, level = Path(__file__).parent, sys._getframe(), 1
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def warn_once(message: str, said: set[str]) -> None:
    """`said` is what this job has been told already."""
    if message not in said:
        said.add(message)
        warn(message)
