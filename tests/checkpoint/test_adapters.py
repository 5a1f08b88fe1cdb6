"""LoRAs merged at load, held to PEFT running them unmerged."""

import json

import pytest
import torch
import transformers
from tiny import CHAT_TEMPLATE, DEVICE, FAMILIES, save_tiny, save_tokenizer, tiny_reference
from torch.testing import assert_close

from nanobatch import load, save

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")  # PEFT has much to say
IDS = torch.arange(3, 300, 12)[None]


def train(tmp_path, family="llama", sizes=None, tokens=None, kind=peft.LoraConfig, **settings):
    """Write tmp_path/base and tmp_path/lora, with all that the adapter trains made random. Returns PEFT's reading."""
    save_tiny(tmp_path / "base", family, **sizes or {})

    def base():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    torch.manual_seed(0)
    model = peft.get_peft_model(base(), kind(**{"target_modules": "all-linear"} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "lora")
    return peft.PeftModel.from_pretrained(base(), tmp_path / "lora").eval()


def assert_same(reference, name, within=2e-4, **options):
    model, _ = load(name, DEVICE, "float32", **options)
    assert_close(model(IDS.to(DEVICE)).cpu(), reference(IDS).logits, atol=within, rtol=1e-4)


def refusal(name, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        load(name, **options)
    assert "\n" not in str(caught.value) and "adapter" in str(caught.value)
    return str(caught.value)


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "starcoder2"])
def test_a_lora_on_every_matrix(tmp_path, family):
    targets = ["q_proj", "k_proj", "o_proj"] if family == "qwen3_moe" else "all-linear"
    reference = train(tmp_path, family, target_modules=targets, lora_alpha=24)
    assert not torch.allclose(reference(IDS).logits, tiny_reference(family)(IDS).logits, atol=0.01)
    within = 1e-3 if family.startswith("qwen3_5") else 2e-4  # float32's rounding adds up in a recurrent state
    assert_same(reference, tmp_path / "base", within, adapter=tmp_path / "lora")


ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize("family", ["gemma3_text", "granite"])  # one of ours and one of transformers'
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 3},
        {"use_dora": True},
        {
            "rank_pattern": {"q_proj": 2, r"^model.layers.1.mlp.up_proj": 5},
            "alpha_pattern": {"0.mlp.down_proj": 40},
        },
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "bias": "all"},
        {"modules_to_save": ["lm_head", "input_layernorm"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ENDS, "tokens": 456},
        {"tokens": 456},
        {"target_modules": ENDS},
        {"target_modules": ["embed_tokens"], "tokens": 456},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_variants_on_a_tied_model(tmp_path, family, settings):
    reference = train(tmp_path, family, {"tie_word_embeddings": True, "attention_bias": True}, **settings)
    assert_same(reference, tmp_path / "lora")
    save(*load(tmp_path / "lora", "cpu"), tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(IDS).logits, reference(IDS).logits, atol=2e-4, rtol=1e-4)


def test_dora_and_a_head_on_gpt2_which_stores_only_its_blocks_transposed(tmp_path):
    assert_same(train(tmp_path, "gpt2", use_dora=True, target_modules=["c_proj", "lm_head"]), tmp_path / "lora")


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_an_adapter_beside_the_weights_is_applied_once(tmp_path, family):
    reference = train(tmp_path, family)
    reference.save_pretrained(tmp_path / "base", safe_serialization=family != "llama")
    assert_same(reference, tmp_path / "base")
    assert_same(reference, tmp_path / "base", adapter=tmp_path / "base")
    assert "only one" in refusal(tmp_path / "base", adapter=tmp_path / "lora")
    assert "only one" in refusal(tmp_path / "lora")


def test_the_adapters_tokenizer_wins_and_the_bases_ends_still_count(tmp_path):
    train(tmp_path, sizes={"eos_token_id": [1, 2]})
    assert not load(tmp_path / "lora")[1].has_chat_template
    save_tokenizer(tmp_path / "lora", chat_template=CHAT_TEMPLATE)
    for _ in "with its own tokenizer.json", "with the base's":
        _, tokenizer = load(tmp_path / "lora")
        assert (tokenizer.chat_template, tokenizer.eos_ids) == (CHAT_TEMPLATE, {1, 2})
        (tmp_path / "lora/tokenizer.json").unlink(missing_ok=True)


@pytest.mark.cpu
def test_it_is_merged_before_quantising(tmp_path):
    reference = train(tmp_path, lora_alpha=64)
    adapted, base = (load(tmp_path / name, quantize="int8")[0](IDS) for name in ("lora", "base"))
    assert (adapted - reference(IDS).logits).norm() < 0.3 * (base - reference(IDS).logits).norm()


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [5, 6]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"target_parameters": ["mlp.experts.gate_up_proj"]},
        {"use_something_new": True},
        {"lora_alpha": "big"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, changes):
    train(tmp_path)
    edit_settings(tmp_path / "lora", **changes)
    assert next(iter(changes)) in refusal(tmp_path / "lora")


def test_an_adapter_for_another_model_is_refused(tmp_path):
    train(tmp_path)
    lora = tmp_path / "lora"
    assert "does not fit" in refusal(save_tiny(tmp_path / "wider", intermediate_size=96), adapter=lora)
    assert "this model lacks" in refusal(save_tiny(tmp_path / "short", num_hidden_layers=1), adapter=lora)
    assert "this model lacks" in refusal(save_tiny(tmp_path / "gpt2", "gpt2"), adapter=lora)
    assert "this model lacks" in refusal(save_tiny(tmp_path / "foreign", "starcoder2"), adapter=lora)


def test_an_adapter_that_is_not_whole_is_refused(tmp_path):
    train(tmp_path)
    base, lora = tmp_path / "base", tmp_path / "lora"
    assert "no adapter_config.json" in refusal(base, adapter=base)
    edit_settings(lora, base_model_name_or_path=str(tmp_path / "gone"))
    assert "base model cannot be had" in refusal(lora)
    edit_settings(lora, base_model_name_or_path=None)
    assert "does not name its base" in refusal(lora)
    (lora / "adapter_model.safetensors").write_bytes(b"cut")
    assert "cannot read" in refusal(base, adapter=lora)
    (lora / "adapter_model.safetensors").unlink()
    assert "has no weights" in refusal(base, adapter=lora)
