"""For the tests that run the examples and the docs: this checkout under its installed name, and quick models."""

import importlib.util
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from checkpoint import find_checkpoint, read_config
from model import Transformer
from tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = {"openai-community/gpt2": "gpt2", "EleutherAI/pythia-70m": "pythia", SMOLLM: "smollm"}  # of conftest.py

# `import nanobatch` finds these files, whether or not some copy of the project is installed.
spec = importlib.util.spec_from_file_location("nanobatch", ROOT / "__init__.py")
sys.modules["nanobatch"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["nanobatch"])


def replace_load(monkeypatch, load):
    monkeypatch.setattr("library.load", load)
    monkeypatch.setattr("library.command.load", load)


def real_models(request):
    """A `load` that hands out the models which the fixtures hold already."""
    return lambda name, *args, **kwargs: request.getfixturevalue(FIXTURES[name])


def load_stand_in(name, device=None, dtype=None, quantize=None, **options):
    """A narrow random network with a real model's tokenizer and context. Other names get SmolLM2's."""
    assert quantize in (None, "int8", "int4")
    return stand_in(name if name in FIXTURES else SMOLLM)


@cache
def stand_in(name):
    folder = find_checkpoint(name)
    _, _, config = read_config(folder)
    narrow = replace(config, width=16, mlp_width=16, n_layers=1, n_heads=1, n_kv_heads=1, tied=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Transformer(narrow).eval(), load_tokenizer(folder)
