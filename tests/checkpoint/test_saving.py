"""`save` writes what transformers and `load` read back."""

import copy
import json
import signal
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_model import IDS, OLD_SPELLINGS, VARIANTS, edit_config
from tiny import CHAT_TEMPLATE, DEVICE, save_tiny, tiny_reference
from torch.testing import assert_close

import nanobatch.checkpoint.saving as checkpoint_saving
from model import Transformer
from nanobatch import load, save

CHAT = [{"role": "user", "content": "Hello there"}]


def assert_read_back(model, tokenizer, folder):
    save(model, tokenizer, folder)
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    assert_close(theirs.to(DEVICE)(IDS).logits, model(IDS), atol=1e-4, rtol=1e-4)
    assert_close(load(folder, DEVICE, "float32")[0](IDS), model(IDS), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=lambda x: x if isinstance(x, str) else "-".join(x))
def test_every_family_is_stored_as_transformers_stores_it(tmp_path, family, options):
    model, tokenizer = load(save_tiny(tmp_path / "in", family, **options), DEVICE, "float32")
    assert_read_back(model, tokenizer, tmp_path / "out")
    assert_close(*(load_file(tmp_path / side / "model.safetensors") for side in ("in", "out")))


@pytest.mark.parametrize(("family", "options", "drop", "old"), OLD_SPELLINGS)
def test_old_configs_are_saved_so_that_transformers_knows_them(tmp_path, family, options, drop, old):
    edit_config(save_tiny(tmp_path, family, **options), drop, **old)
    assert_read_back(*load(tmp_path, DEVICE, "float32"), tmp_path / "out")


def test_a_trained_model_is_saved_over_its_own_checkpoint(tmp_path):
    save_tiny(tmp_path, chat_template="old")
    (tmp_path / "model.safetensors").unlink()
    tiny_reference().save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "chat_template.jinja").write_text("older")
    (tmp_path / "notes.txt").write_text("mine")
    model, _ = load(tmp_path, DEVICE, "float32")
    model(IDS).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    other = load(save_tiny(tmp_path / "other", chat_template=CHAT_TEMPLATE, eos_token_id=[1, 2]))[1]
    assert_read_back(model, other, tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    ours, theirs = load(tmp_path)[1], transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.eos_ids == {1, 2}
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(CHAT) == other.encode_chat(CHAT) == expected


def test_a_new_model_in_the_style_of_a_loaded_one(tiny, tmp_path):
    model, tokenizer = tiny
    smaller = Transformer(replace(model.config, n_layers=1, mlp_width=24, tied=True)).to(DEVICE)
    assert_read_back(smaller, tokenizer, tmp_path)
    with pytest.raises(ValueError, match="a llama config cannot say its parallel"):
        save(Transformer(replace(model.config, parallel=True)), tokenizer, tmp_path)
    with pytest.raises(ValueError, match="no family"):
        save(Transformer(replace(model.config, source={})), tokenizer, tmp_path)


def test_half_precision_comes_back_bit_for_bit(tmp_path):
    save_tiny(tmp_path, "gemma3_text")
    tiny_reference("gemma3_text").bfloat16().save_pretrained(tmp_path)
    save(*load(tmp_path, DEVICE, "bfloat16"), tmp_path / "out")
    assert_close(*(load_file(folder / "model.safetensors") for folder in (tmp_path, tmp_path / "out")), atol=0, rtol=0)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


def test_a_rebuilt_model_is_refused(tiny, tmp_path):
    model = copy.deepcopy(tiny[0])
    model.head = torch.nn.Sequential(model.head)
    with pytest.raises(ValueError, match="head.weight is not what its config describes"):
        save(model, tiny[1], tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_failed_save_leaves_the_old_checkpoint(tiny, tmp_path, monkeypatch):
    model, tokenizer = copy.deepcopy(tiny[0]), tiny[1]
    save(model, tokenizer, tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.norm.weight.data += 1
    monkeypatch.setattr(checkpoint_saving, "write_tokenizer", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        save(model, tokenizer, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_with_an_adapter_is_refused(tiny, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="has an adapter"):
        save(*tiny, tmp_path)
