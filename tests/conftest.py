"""Models that tests share, each a (model, tokenizer) pair in float32. A test that changes one must copy it first.

They are on the CPU, or where `pytest --device cuda` says.
"""

import os
import signal
from pathlib import Path

import pytest
import tiny as tiny_module
import torch
from tiny import save_tiny

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' models go, such as cuda or mps")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: is about the CPU's own code, so --device skips it")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored
    try:
        device = torch.empty(0, device=config.getoption("--device")).device
    except (RuntimeError, AssertionError) as error:
        raise pytest.UsageError(f"--device takes one device: {error}") from None
    tiny_module.DEVICE = str(device)
    if device.type == "cpu":  # so that what is loaded without a device, or by a child process, is on the CPU too
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_report_header():
    return f"device: {tiny_module.DEVICE}"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cpu") and tiny_module.DEVICE != "cpu":
            item.add_marker(pytest.mark.skip(reason="a test of the CPU's own code"))


def load_pair(name):
    from nanobatch import load  # not at the top: tests/root/ runs without the package

    return load(name, tiny_module.DEVICE, "float32")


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
