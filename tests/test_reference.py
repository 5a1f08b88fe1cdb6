"""The folders against the five root files: the same text, and no edit to the five passed over in silence."""

import inspect
import json
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from scripted import both_loops, random_prompts, tokens, with_eos
from tiny import CHAT_TEMPLATE, DEVICE, FAMILIES, save_tiny

from generate import generate_tokens, main
from model import from_pretrained
from nanobatch import load
from nanobatch.engine import edits

FILES, FOLDERS = ["generate", "model", "kvcache", "tokenizer", "constrain"], ["nanobatch"]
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


def test_the_checksums_are_those_of_the_root_files():
    """If this fails after an edit, make the same edit in the folders, and then copy the new number."""
    assert {part: edits.checksum(part) for part in edits.UNEDITED} == edits.UNEDITED


def test_only_code_counts_as_an_edit():
    code = 'from model import x\ndef f():\n    return "#a"\n'
    remarks = '"""Mine."""\nfrom model import x  # why\n\ndef f():\n    # "hm\n    return "#a"\n'
    assert edits.code_only(remarks) == edits.code_only(code)
    assert edits.code_only(code.replace("#a", "#b")) != edits.code_only(code)


def root_functions_run(argv):
    """(file, qualified name) of each function of the five that a command calls."""
    seen = set()

    def note(frame, event, argument):
        seen.add(frame.f_code)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        assert main(argv) == 0
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    ours = [code for code in seen if Path(code.co_filename).parent == ROOT]
    return {(Path(code.co_filename).name, code.co_qualname.partition(".<locals>")[0]) for code in ours}


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "qwen3_moe"])
def test_what_only_the_reference_runs_is_watched(tmp_path, family):
    folder = save_tiny(tmp_path, family, chat_template=CHAT_TEMPLATE)
    (tmp_path / "prompts.txt").write_text("Hello </s>\n")
    flags = ["--prompts", str(tmp_path / "prompts.txt"), "--model", str(folder), "--max-new-tokens", "3"]
    by_the_folders = root_functions_run(flags)  # first, as some functions are cached
    mirrored = inspect.getsource(__import__("nanobatch.engine.compiled").engine.compiled.checksums)
    watched = {function.__qualname__ for function in edits.FUNCTIONS.values()}
    for file, name in root_functions_run([*flags, "--reference"]) - by_the_folders:
        assert file in edits.UNEDITED or name in watched or name in mirrored, name


@pytest.mark.parametrize("loop", [[], ["--plain"]], ids=["engine", "plain"])
def test_an_edit_gets_one_line_where_it_is_not_run(tmp_path, tiny_folder, loop):
    for name in FILES:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    for name in FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / name)
    changes = {
        "kvcache.py": ("(key <= query)", "(key == query)"),
        "generate.py": ("logits.argmax()", "logits.argmin()"),
        "constrain.py": ("# the last code point", "# a reader's remark"),
    }
    for name, (old, new) in changes.items():
        source = (tmp_path / name).read_text(encoding="utf-8")
        assert old in source
        (tmp_path / name).write_text(source.replace(old, new), encoding="utf-8")
    flags = ["--prompts", ROOT / "examples/prompts.txt", "--model", tiny_folder, "--max-new-tokens", "2", *loop]
    done = subprocess.run([sys.executable, "generate.py", *flags], cwd=tmp_path, capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if "--reference" in line]
    named = [name for line in said for name in changes if name in line]
    assert done.returncode == 0 and named == (["generate.py"] if loop else ["generate.py", "kvcache.py"])
