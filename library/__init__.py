"""The functions that users call. `from generate import load, generate` leads here.

loading.py  load: a model and its tokenizer
calls.py    generate and score, on the engine
plain.py    generate_batch: the root's padded loop with every row option, for hooks and for comparison
command.py  main: the full command line
"""

from checkpoint.saving import save
from library.calls import generate, score
from library.command import main
from library.loading import load
from library.plain import generate_batch, greedy, run_batch, run_plain

__all__ = ["generate", "generate_batch", "greedy", "load", "main", "run_batch", "run_plain", "save", "score"]
