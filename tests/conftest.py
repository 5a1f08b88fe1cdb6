"""Models that tests share, each a (model, tokenizer) pair on the CPU. A test that changes one must copy it first."""

import pytest
from tiny import save_tiny

from checkpoint import find_checkpoint, load_model
from tokenizer import load_tokenizer


def load_pair(name):
    folder = find_checkpoint(name)
    return load_model(folder, device="cpu"), load_tokenizer(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return load_pair(tiny_folder)


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    return load_pair(save_tiny(tmp_path_factory.mktemp("tiny_sentencepiece"), tokenizer="sentencepiece"))


@pytest.fixture(scope="session")
def gpt2():
    return load_pair("openai-community/gpt2")


@pytest.fixture(scope="session")
def pythia():
    return load_pair("EleutherAI/pythia-70m")


@pytest.fixture(scope="session")
def smollm():
    return load_pair("HuggingFaceTB/SmolLM2-135M-Instruct")
