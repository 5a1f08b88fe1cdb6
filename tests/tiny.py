"""Tiny checkpoints, written by transformers, with every parameter random and a small tokenizer built by hand."""

import json
import re
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

DEVICE = "cpu"  # conftest.py sets it from pytest --device, before any test is imported
BOS, EOS, PAD = "<s>", "</s>", "<pad>"
BOS_ID, EOS_ID, PAD_ID = 0, 1, 2
VOCAB_SIZE = 448  # both tokenizers have fewer tokens than this, as real ones often do
WORDS = [" the", " there", " and", " is", " a", " of", " to", " in", " yes", " no", "yes", "no", "Hello", "ing", "er"]
WORDS += ["true", "false", "null", '":', '",', '{"', '"}', ' "', "12", "00", "  ", "\n\n", "é"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256}
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
GROUPED = SIZES | {"intermediate_size": 80, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 8, "sliding_window_pattern": 2}
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
DELTA = {"linear_key_head_dim": 12, "linear_value_head_dim": 36, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 = GROUPED | DELTA | {"head_dim": 16, "num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
GEMMA4 = GROUPED | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 30.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
INPUTS = {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 12}
LESSON = ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"]  # the families of model.py itself
FAMILIES = {  # name -> model_type, config
    "gpt2": ("gpt2", GPT2),
    "gpt_bigcode": ("gpt_bigcode", GPT2),
    "gpt_neox": ("gpt_neox", SIZES | {"hidden_size": 64, "intermediate_size": 80}),
    "falcon": ("falcon", SIZES),
    "falcon_40b": ("falcon", SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "stablelm": ("stablelm", GROUPED | {"hidden_size": 64}),
    "llama": ("llama", GROUPED | {"head_dim": 16}),
    "mistral": ("mistral", GROUPED | {"head_dim": 16, "sliding_window": 8}),
    "qwen2": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", GROUPED | {"head_dim": 16, "norm_topk_prob": True} | EXPERTS),
    "phi3": ("phi3", GROUPED | {"hidden_size": 64, "partial_rotary_factor": 0.75, "sliding_window": 8}),
    "smollm3": ("smollm3", GROUPED | {"no_rope_layer_interval": 2}),
    "gemma3_text": ("gemma3_text", GROUPED | GEMMA),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 20}),
    "gemma4_text": ("gemma4_text", GEMMA4 | INPUTS | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}


def save_tiny(folder, family="llama", tokenizer="bytes", chat_template=None, **config_overrides):
    """Write a model and its tokenizer into `folder`, and return the folder as a Path."""
    tiny_reference(family, **config_overrides).save_pretrained(folder)
    save_tokenizer(folder, tokenizer, chat_template)
    return Path(folder)


def tiny_reference(family="llama", **config_overrides):
    import transformers  # slow to import, and not every test needs it

    transformers.logging.disable_progress_bar()
    model_type, sizes = FAMILIES.get(family, (family, GROUPED))  # any other is a model_type of transformers'
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | ids | config_overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    # Fresh biases are 0 and fresh norms 1, which would hide a dropped bias or two swapped norms. Blocks write more
    # than the embedding does, so that the next token depends on the whole context and not on the last token alone.
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("conv1d.weight", "shared_expert_gate.weight")):  # too narrow to be centred
            parameter.data = noise * 0.5
        elif parameter.dim() >= 2:
            noise -= noise.mean(0) + noise.mean(1, keepdim=True)  # or GELU's positive mean favours a few tokens
            parameter.data = noise * 1.5 / config.hidden_size**0.5
        else:
            parameter.data = 0.1 * noise if name.endswith("bias") else 1 + 0.2 * noise
    for module in model.modules():
        if re.fullmatch("Qwen3_5.*RMSNorm", type(module).__name__):  # it adds 1 itself
            module.weight.data -= 1
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.fill_(0.9)
            module.self_attn.q_norm.weight.data *= 0.4  # Gemma 4 does not scale its scores
        if isinstance(module, torch.nn.Embedding):
            module.weight.data *= 2 / getattr(module, "scalar_embed_scale", 1)
    return model.eval()


def save_tokenizer(folder, kind="bytes", chat_template=None):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = {"bytes": byte_level_tokenizer, "sentencepiece": sentencepiece_tokenizer}[kind]()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in (BOS, EOS, PAD)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    if chat_template is not None:
        settings["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def byte_level_tokenizer():
    """Like GPT-2's: it adds no BOS."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spelling.pre_tokenize_str(word)[0][0] for word in WORDS]
    tokenizer = Tokenizer(bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece_tokenizer():
    """Like Llama 2's: it adds a BOS and a space, and spells other characters with tokens such as <0xF0>."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "é", *map(chr, range(33, 127))]
    words = [word.replace(" ", "▁") for word in WORDS if "\n" not in word]
    tokenizer = Tokenizer(bpe(alphabet, words, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, BOS_ID)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def bpe(alphabet, words, **options):
    """A vocabulary in which each word grows from the left, a character at a time."""
    merges = list(dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word))))
    tokens = [BOS, EOS, PAD, *alphabet, *(left + right for left, right in merges)]
    return models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options)
