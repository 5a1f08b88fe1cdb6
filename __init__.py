"""Installed, this folder is the package `nanobatch`. A script in a checkout never runs this file: read generate.py."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine import Engine
    from generate import generate, generate_batch, load, save, score
    from request import Result

__all__ = ["Engine", "Result", "generate", "generate_batch", "load", "save", "score"]

import_module(".install.package", __name__).set_up(__name__)
