"""For the tests that run the examples and the docs: this checkout under its installed name, and quick models."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from model import Transformer
from nanobatch import load
from nanobatch.checkpoint import find_checkpoint
from nanobatch.models.families import read_config
from tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIXTURES = {"openai-community/gpt2": "gpt2", "EleutherAI/pythia-70m": "pythia", SMOLLM: "smollm"}  # of conftest.py


def replace_load(monkeypatch, load):
    monkeypatch.setattr("nanobatch.load", load)
    monkeypatch.setattr("nanobatch.jobs.backend.load", load)
    monkeypatch.setattr("nanobatch.serve.command.load", load)


def real_models(request):
    """A `load` that hands out the models which the fixtures hold already."""

    def shared(name, *args, **kwargs):
        with patch("nanobatch.load", load):  # the fixture may still have to load it
            return request.getfixturevalue(FIXTURES[name])

    return shared


def load_stand_in(name, device=None, dtype=None, quantize=None, **options):
    """A narrow random network with a real model's tokenizer and context. Other names get SmolLM2's."""
    assert quantize in (None, "auto", "int16", "int8", "int4")
    return stand_in(name if name in FIXTURES else SMOLLM)


@cache
def stand_in(name):
    folder = find_checkpoint(name)
    _, _, config = read_config(folder)
    narrow = replace(config, width=16, mlp_width=16, n_layers=1, n_heads=1, n_kv_heads=1, tied=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Transformer(narrow).eval(), load_tokenizer(folder)
