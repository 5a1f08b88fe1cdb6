"""The package against the five root files: the same text, and no edit to the five passed over in silence."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import both_loops, random_prompts, tokens, with_eos
from tiny import DEVICE, FAMILIES, save_tiny

from generate import generate_tokens, main
from model import from_pretrained
from nanobatch import checksums, generate, load

FILES = ["generate", "model", "kvcache", "tokenizer", "constrain"]
ROOT = Path(__file__).resolve().parents[1]


@both_loops
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_root_loops(tmp_path, loop, family):
    rng, folder = random.Random(family), save_tiny(tmp_path, family)
    model, tokenizer = load(folder, DEVICE, "float32", trainable=rng.random() < 0.5)
    tokenizer = with_eos(tokenizer, *rng.sample(range(3, 250), 12))
    prompts = random_prompts([rng.randint(1, 90) for _ in range(7)] + [250], rng.randrange(99))
    ids, vocabulary = [prompt["prompt_ids"] for prompt in prompts], len(tokenizer.token_bytes)
    expected = generate_tokens(from_pretrained(folder, DEVICE), ids, tokenizer.eos_ids, 20, vocab_size=vocabulary)
    assert tokens(loop(model, tokenizer, prompts, max_new_tokens=20, batch_size=rng.randint(2, 8))) == expected


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_both_commands_write_the_same_text(capsys, name):
    flags = [
        "--prompts",
        str(ROOT / "examples/prompts.txt"),
        "--model",
        name,
        "--max-new-tokens",
        "10",
        "--device",
        "cpu",
    ]
    texts = []
    for extra in ([], ["--reference"]):
        assert main(flags + extra) == 0
        texts.append([json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()])
    assert texts[0] == texts[1] and len(texts[0]) == 5


def test_the_checksums_are_those_of_the_scripts():
    """If this fails after an edit, make the same edit in the package; checksums.py says how to accept it."""
    assert not {script: names for script in checksums.SCRIPTS if (names := checksums.edited(script))}


def test_only_code_counts_as_an_edit():
    code = 'from model import x\ndef f():\n    return "#a"\n'
    remarks = '"""Mine."""\nfrom model import x  # why\n\ndef f():\n    # "hm\n    return "#a"\n'
    assert checksums.code_only(remarks) == checksums.code_only(code)
    assert checksums.code_only(code.replace("#a", "#b")) != checksums.code_only(code)


@pytest.fixture
def fork(tmp_path, tiny_folder):
    """Edits a copy of the source. That gives a function which runs the command there."""

    def run(*flags):
        job = ["--prompts", ROOT / "examples/prompts.txt", "--model", tiny_folder, "--max-new-tokens", "4", *flags]
        return subprocess.run([sys.executable, "generate.py", *job], cwd=tmp_path, capture_output=True, text=True)

    def edit(*changes):
        for name in FILES:
            shutil.copy(ROOT / f"{name}.py", tmp_path)
        shutil.copytree(ROOT / "nanobatch", tmp_path / "nanobatch")
        for name, old, new in changes:
            source = (tmp_path / name).read_text(encoding="utf-8")
            assert old in source
            (tmp_path / name).write_text(source.replace(old, new), encoding="utf-8")
        return run

    return edit


def texts_of(output):
    return [json.loads(line)["text"] for line in output.splitlines()]


@pytest.mark.parametrize("loop", [[], ["--plain"]], ids=["engine", "plain"])
def test_an_edit_gets_one_line_where_it_may_not_be_run(fork, loop):
    done = fork(
        ("kvcache.py", "(key <= query)", "(key == query)"),
        ("generate.py", "logits.argmax()", "logits.argmin()"),
        ("constrain.py", "# the last code point", "# a reader's remark"),
        ("tokenizer.py", 'decode(errors="replace")', 'decode(errors="ignore")'),
        ("model.py", "copy=True", "copy=False"),
    )(*loop)
    said = [line for line in done.stderr.splitlines() if "--reference" in line]
    named = [re.search(r"(\w+)\.py has been edited \((\w+)", line).groups() for line in said]
    expected = [
        ("generate", "sample"),
        ("kvcache", "visible"),
        ("model", "from_pretrained"),
        ("tokenizer", "Tokenizer"),
    ]
    assert done.returncode == 0 and named == [pair for pair in expected if not (loop and pair[0] == "kvcache")]
    assert not re.search(r"\d{6}", "".join(said))


def test_an_edit_to_the_weights_or_the_table_is_run(fork, tiny, capsys):
    run = fork(
        ("model.py", "torch.cat(parts) if", "-torch.cat(parts) if"),
        ("model.py", "FAMILIES = {", 'FAMILIES = {"mine": Family(LLAMA_NAMES, LLAMA),'),
    )
    done, prompts = run(), (ROOT / "examples/prompts.txt").read_text().splitlines()
    unedited = [result.text for result in generate(*tiny, prompts, max_new_tokens=4, token_healing=False)]
    assert texts_of(done.stdout) == texts_of(run("--reference").stdout) != unedited and "edited" not in done.stderr


def test_a_new_argument_or_flag_points_to_the_loop_that_has_it(fork):
    run = fork(
        ("model.py", "q, k, v, self.window)", "q, k, v, self.window, 2.0)"),
        (
            "generate.py",
            '    parser.add_argument("--regex"',
            '    parser.add_argument("--tau")\n    parser.add_argument("--regex"',
        ),
    )
    for done in run(), run("--tau", "3"):
        assert done.returncode == 2 and "Traceback" not in done.stderr and "--reference" in done.stderr.splitlines()[-1]
