"""`save` writes what transformers and `load` read back."""

import copy
import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait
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
from nanobatch.checkpoint.reader import Reader

CHAT = [{"role": "user", "content": "Hello there"}]


@pytest.fixture
def own(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "own")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def trained(pair):
    pair[0].norm.weight.data += 1
    pair[0].embed.weight.data *= 2
    return pair


def assert_replaced_only_if_asked(pair, folder, cause):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=f"{cause}.*overwrite"):
        save(*pair, folder)
    assert contents(folder) == before
    save(*pair, folder, overwrite=True)
    assert_close(load(folder, DEVICE, next(pair[0].parameters()).dtype)[0](IDS), pair[0](IDS))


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
    before = contents(tmp_path)
    model.norm.weight.data += 1
    monkeypatch.setattr(checkpoint_saving, "write_tokenizer", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        save(model, tokenizer, tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_with_an_adapter_is_refused(tiny, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="has an adapter"):
        save(*tiny, tmp_path)


def test_another_model_is_not_replaced_unasked(tiny_folder, own):
    assert_replaced_only_if_asked(trained(load(tiny_folder, DEVICE)), own, "not this model's")


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"]
)
def test_a_projects_file_is_not_replaced_unasked(tiny, tmp_path, name):
    (tmp_path / name).write_text("[1, 2]")
    assert_replaced_only_if_asked(tiny, tmp_path, name)


@pytest.mark.filterwarnings("ignore:quantised weights")
@pytest.mark.parametrize("how", [{"dtype": "bfloat16"}, {"quantize": "int4"}])
def test_an_original_is_not_replaced_by_a_lesser_copy_unasked(own, how):
    assert_replaced_only_if_asked(load(own, DEVICE, **how), own, "original")


def test_training_saves_into_one_folder_again_and_again_and_goes_on_from_there(tiny_folder, tmp_path):
    for start in tiny_folder, tmp_path:
        pair = load(start, DEVICE, "bfloat16")
        for _ in range(2):
            save(*trained(pair), tmp_path)
            assert torch.equal(load(tmp_path, DEVICE, "bfloat16")[0](IDS), pair[0](IDS))


def test_generation_settings_are_kept(own, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "eos_token_id": [1, 2]}
    (own / "generation_config.json").write_text(json.dumps(settings))
    save(*load(own), tmp_path / "copy")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "copy").to_dict().items() >= settings.items()


def test_an_adapter_is_never_applied_twice_and_its_base_is_kept(own, tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(own)
    pair = load(peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)), tokenizer=own)
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/README.md").write_text("mine")
    for _ in range(2):
        save(*pair, tmp_path / "lora")
    assert (tmp_path / "lora/README.md").read_text() == "mine"
    merged = load(tmp_path / "lora", "cpu")
    save(*merged, tmp_path / "merged")
    with pytest.raises(FileExistsError, match="not this adapter's base"):
        save(*pair, tmp_path / "merged", overwrite=True)
    with pytest.raises(FileExistsError, match="not this model's"):
        save(*merged, own)
    save(*pair, own, overwrite=True)
    assert_close(load(own, "cpu")[0](IDS), merged[0](IDS))


def test_every_rank_may_save(tiny_folder, tmp_path):
    ranks = [load(tiny_folder, DEVICE) for _ in range(3)]
    with ThreadPoolExecutor(len(ranks)) as pool:
        for _ in range(8):
            list(pool.map(lambda pair: save(*trained(pair), tmp_path), ranks))
    assert torch.equal(load(tmp_path, DEVICE)[0](IDS), ranks[0][0](IDS))
    assert not list(tmp_path.glob(".*"))


def midway(monkeypatch, action):
    """Do this once, after a loader has read the embedding and before it reads the blocks."""
    blocks, actions = Reader.blocks, [action]
    monkeypatch.setattr(Reader, "blocks", lambda self: (actions and actions.pop()(), blocks(self))[1])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no locks on folders")
def test_a_save_waits_for_a_load(own, monkeypatch):
    old, new, saves = load(own, DEVICE), trained(load(own, DEVICE)), []
    new[0].blocks[0].attention.qkv.weight.data *= 2
    with ThreadPoolExecutor(1) as pool:
        midway(monkeypatch, lambda: (saves.append(pool.submit(save, *new, own)), wait(saves, 0.5)))
        assert torch.equal(load(own, DEVICE)[0](IDS), old[0](IDS))
        saves[0].result()
    assert torch.equal(load(own, DEVICE)[0](IDS), new[0](IDS))


def test_a_load_is_refused_if_another_program_saves_meanwhile(own, tmp_path, monkeypatch):
    newer = save_tiny(tmp_path / "newer") / "model.safetensors"
    midway(monkeypatch, lambda: newer.replace(own / newer.name))
    with pytest.raises(OSError, match="was written to while it was being read"):
        load(own, DEVICE)
