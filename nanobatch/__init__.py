"""Batched text generation: the fast and complete version of the five scripts."""

from nanobatch import _scripts  # noqa: F401
from nanobatch.api import generate, score
from nanobatch.checkpoint.load import load
from nanobatch.checkpoint.saving import save
from nanobatch.decode.row import Row
from nanobatch.engine.engine import Engine
from nanobatch.engine.plain import generate_batch
from nanobatch.request.result import Result

__version__ = "0.2.0"
__all__ = ["Engine", "Result", "Row", "generate", "generate_batch", "load", "save", "score"]
