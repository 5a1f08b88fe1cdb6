"""generate.py and tokenizer.py with no folder: the loop against transformers and `re`, and the command line."""

import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tiny import CHAT_TEMPLATE, DEVICE, EOS, EOS_ID, save_tiny, tiny_reference

from constrain import FSM
from generate import encode, generate_tokens, main, sample
from model import from_pretrained
from tokenizer import load_tokenizer

ROOT = Path(__file__).resolve().parents[2]
FIVE = ["generate.py", "model.py", "kvcache.py", "tokenizer.py", "constrain.py"]
LINES = ["Hello", "there is a", "é and 日本語", "no " * 30 + "yes"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), tokenizer="sentencepiece", chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def model(folder):
    return from_pretrained(folder, DEVICE)


@pytest.fixture
def command(folder, tmp_path, capsys):
    """Runs the command line on LINES, and returns its status, its results and its stderr."""
    (tmp_path / "prompts.txt").write_text("\n".join(LINES), encoding="utf-8")

    def run(*flags):
        usual = ["--reference", "--prompts", tmp_path / "prompts.txt", "--model", folder, "--max-new-tokens", 12]
        capsys.readouterr()
        status = main([str(flag) for flag in (*usual, "--device", DEVICE, *flags)])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def ragged(seed, count=6):
    rng = random.Random(seed)
    return [[rng.randrange(3, 300) for _ in range(rng.randint(1, 30))] for _ in range(count)]


def test_the_root_is_five_short_scripts():
    sizes = {path.name: len(path.read_text(encoding="utf-8").splitlines()) for path in ROOT.glob("*.py")}
    assert sizes.keys() == set(FIVE)
    assert sum(sizes.values()) <= 1550 and sizes["model.py"] <= 650 and sizes["constrain.py"] <= 280


@pytest.mark.parametrize("seed", range(3))
def test_a_padded_batch_writes_what_transformers_does_for_each_row(model, seed):
    reference, prompts, eos_ids = tiny_reference(), ragged(seed), [*range(3, 448, 15)]
    outputs = generate_tokens(model, prompts, eos_ids, 16)
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = reference.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False, eos_token_id=eos_ids)
        assert output == ids[0, len(prompt) :].tolist()
    assert len({len(output) for output in outputs}) > 1


def test_a_row_ends_at_the_context_length(model):
    context = model.config.context_length
    assert [len(output) for output in generate_tokens(model, [[5] * (context - 2), [5]], [], 6)] == [2, 6]
    assert generate_tokens(model, [[5]], [], 0) == [[]] and generate_tokens(model, [], []) == []


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, 0), (0.5, 0), (2.0, 3)])
def test_draws_follow_the_softmax(temperature, top_k):
    logits, rng = torch.tensor([1.0, 0.0, -1.0, 2.0, -torch.inf]), np.random.default_rng(0)
    counts = Counter(sample(logits, temperature, top_k, rng) for _ in range(4000))
    kept = logits.masked_fill(logits < 0, -torch.inf) if top_k else logits
    assert [counts[i] / 4000 for i in range(5)] == pytest.approx((kept / temperature).softmax(0).tolist(), abs=0.025)


@pytest.mark.parametrize("pattern", [r"(yes|no)!", r"^\d{2,4}-[a-cé]{1,3}$", r"日[本語]{2}"])
def test_sampled_text_matches_its_regex(model, folder, pattern):
    tokenizer = load_tokenizer(folder)
    fsm = FSM(pattern, tokenizer.token_bytes, tokenizer.eos_ids)
    for output in generate_tokens(model, ragged(0), tokenizer.eos_ids, 20, 1.0, seeds=range(6), fsm=fsm):
        assert output[-1] == EOS_ID and re.fullmatch(pattern, tokenizer.decode(output))


def test_prompts_are_encoded_as_transformers_does_and_stay_text(folder):
    tokenizer, oracle = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for line in LINES:
        chat = oracle.apply_chat_template([{"role": "user", "content": line}], add_generation_prompt=True)
        assert encode(tokenizer, line, chat=True) == chat["input_ids"]
        assert encode(tokenizer, line, chat=False) == oracle.encode(line)
    ids = encode(tokenizer, f"a{EOS}b", chat=True)
    assert ids.count(EOS_ID) == 1 and f"a{EOS}b" in tokenizer.decode(ids)


def test_a_seeded_row_does_not_depend_on_its_batch(command):
    sampling = ["--temperature", 1, "--top-k", 50, "--seed"]
    status, whole, _ = command(*sampling, 7)
    assert status == 0 and [result["input"] for result in whole] == LINES
    assert command(*sampling, 7, "--batch-size", 1)[1] == command(*sampling, 7, "--batch-size", 3)[1] == whole
    assert command(*sampling, 8)[1] != whole


def test_a_file_from_windows_gives_the_same(command, tmp_path):
    (tmp_path / "saved.txt").write_bytes("\r\n\r\n".join([*LINES, ""]).encode("utf-8-sig"))
    assert command("--prompts", tmp_path / "saved.txt") == command()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--prompts", "rows.csv"], "text file"),
        (["--regex", "(a"], "regex '(a'"),
        (["--regex", r"(a)\1"], "supports only"),
        (["--model", Path(__file__).parent], "no config.json"),
        (["--top-p", "0.9"], "lack --top-p"),
        (["--temperature", "-1"], "--temperature"),
        (["--batch-size", "0"], "--batch-size"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_bad_input_gets_one_line(command, flags, words):
    status, results, err = command(*flags)
    assert (status, results, err.count("\n")) == (2, [], 1) and words in err


def test_the_five_files_run_alone(command, folder, tmp_path):
    for name in FIVE:
        shutil.copy(ROOT / name, tmp_path)
    flags = ["--temperature", "1", "--seed", "3", "--regex", "[a-z ]{3,8}"]
    script = [sys.executable, "-E", "generate.py", "--prompts", "prompts.txt", "--model", folder, "--device", DEVICE]
    done = subprocess.run([*script, "--max-new-tokens", "12", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == command(*flags)[1]
