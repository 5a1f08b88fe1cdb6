"""Weights in and out, and the bridge to transformers. Start at load.py."""

from nanobatch.checkpoint.hub import find_checkpoint

__all__ = ["find_checkpoint"]
