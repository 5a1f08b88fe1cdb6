"""The network, the KV cache and loading, held to transformers on tiny random checkpoints and on three real ones."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from builds import needs_kernels
from safetensors.torch import load_file, save_file
from tiny import DEVICE, FAMILIES, VOCAB_SIZE, save_tiny, tiny_reference
from torch import nn
from torch.testing import assert_close

import model as model_module
import nanobatch
from kvcache import KVCache
from nanobatch import generate, generate_batch, score
from nanobatch.checkpoint import find_checkpoint
from nanobatch.checkpoint.devices import default_dtype
from nanobatch.engine.runner import Runner
from nanobatch.kernels import blocks as in_c
from nanobatch.models.families import read_config
from tokenizer import load_tokenizer

ROOT = Path(__file__).parent.parent
IDS = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0)).to(DEVICE)  # past the tiny windows
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 4.0], "long_factor": [9.0] * 6}


def assert_same_logits(model, reference):
    with torch.no_grad():
        assert_close(model(IDS), reference.to(DEVICE)(IDS).logits, atol=1e-4, rtol=1e-4)


def load(folder, **options):
    """The model alone. Many folders here have no tokenizer."""
    with mock.patch("nanobatch.checkpoint.load.find_tokenizer"):
        return nanobatch.load(folder, **({"device": DEVICE, "dtype": "float32"} | options))[0]


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    for key in drop:
        del config[key]
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(weights), folder / "model.safetensors", {"format": "pt"})


def refusal(name, **options):
    """The message with which loading fails, which must be one line."""
    with pytest.raises((ValueError, OSError)) as caught:
        load(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A tiny Llama that a test may damage."""
    return Path(shutil.copytree(tiny_folder, tmp_path / "llama"))


@pytest.fixture(scope="module")
def family_folder(tmp_path_factory):
    return cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


# ------------------------------------------------------------------------------------------------------- families

VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("gpt2", {"n_inner": 56, "activation_function": "relu", "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("gpt_bigcode", {"scale_attn_weights": False}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    ("gpt_neox", {"attention_bias": False, "tie_word_embeddings": True, "layer_norm_eps": 0.1}),
    ("falcon", {"parallel_attn": False, "bias": True}),
    ("falcon", {"multi_query": False, "ffn_hidden_size": 56, "tie_word_embeddings": False}),
    ("falcon_40b", {"num_ln_in_parallel_attn": 1}),
    ("falcon_40b", {"bias": True, "layer_norm_epsilon": 0.1}),
    ("stablelm", {"use_parallel_residual": True, "use_qkv_bias": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
    ("llama", {"num_key_value_heads": 4, "head_dim": None, "hidden_act": "swish"}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": False}),
    ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5}),
    ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "num_experts_per_tok": 6}),
    ("phi3", {"partial_rotary_factor": 1.0, "sliding_window": None, "tie_word_embeddings": True}),
    ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": {"rope_type": "longrope", **LONGROPE}}),
    ("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 5}),
    ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False, "num_hidden_layers": 5}),
    ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
    ("qwen3_5_text", {"num_hidden_layers": 4, "layer_types": None, "linear_num_key_heads": 4}),
    ("gemma4_text", {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}),
    ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None}),
    ("gemma4_unified_text", {"num_kv_shared_layers": 1, "attention_bias": True, "tie_word_embeddings": False}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", **YARN}}),
    *(
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0} | YARN | options})
        for options in [
            {},
            {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False},
            {"attention_factor": 0.7},
            {"mscale": 2.0, "mscale_all_dim": 0.5},
        ]
    ),
]


def test_every_family_has_a_tiny_model():
    assert {kind for kind, _ in FAMILIES.values()} == set(model_module.FAMILIES)


@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=lambda x: x if isinstance(x, str) else "-".join(x))
def test_logits_match_transformers(tmp_path, family, options):
    reference = tiny_reference(family, **options)
    reference.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), reference)


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | parameters}


OLD_SPELLINGS = [  # family, the config as transformers writes it now, keys to drop, and keys to put in their place
    ("llama", rope(), ["rope_parameters"], {"rope_theta": 500, "rope_scaling": None}),
    ("llama", {"head_dim": None, "num_key_value_heads": 4}, ["rope_parameters", "head_dim", "num_key_value_heads"], {}),
    ("llama", {}, ["rms_norm_eps", "tie_word_embeddings", "hidden_act", "attention_bias", "mlp_bias"], {}),
    ("llama", {}, [], {"sliding_window": 4, "partial_rotary_factor": 0.5, "rope_theta": 7}),  # none of them counts
    (
        "llama",
        rope(rope_type="linear", factor=4.0),
        ["rope_parameters"],
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4}},
    ),
    (
        "llama",
        rope(rope_type="llama3", **LLAMA3),
        ["rope_parameters"],
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    ),
    ("gpt2", {}, ["tie_word_embeddings", "n_inner", "scale_attn_weights"], {"n_ctx": 8}),
    ("gpt_neox", rope(partial_rotary_factor=0.5), ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 500}),
    ("gpt_neox", {}, ["rope_parameters", "use_parallel_residual", "attention_bias"], {"rope_theta": 7}),
    (
        "falcon",
        {},
        ["rope_parameters", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"],
        {"model_type": "RefinedWebModel", "n_embed": 48, "n_layer": 2, "n_head": 4},
    ),
    (
        "falcon_40b",
        {},
        ["rope_parameters", "new_decoder_architecture", "num_kv_heads", "num_ln_in_parallel_attn"],
        {"model_type": "RefinedWeb", "n_head_kv": 2},
    ),
    (
        "stablelm",
        rope(partial_rotary_factor=0.5) | {"layer_norm_eps": 0.1},
        ["rope_parameters", "layer_norm_eps"],
        {"model_type": "stablelm_epoch", "rope_pct": 0.5, "rope_theta": 500, "norm_eps": 0.1},
    ),
    ("qwen2", {}, ["layer_types", "rope_parameters"], {}),
    ("qwen2", {"use_sliding_window": False}, ["layer_types"], {"sliding_window": 8}),
    ("qwen3", {"head_dim": 128}, ["head_dim", "layer_types"], {}),
    (
        "qwen3",
        rope(rope_type="yarn", **YARN),
        ["rope_parameters"],
        {"rope_theta": 500, "max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4}},
    ),
    (
        "phi3",
        rope(rope_type="longrope", **LONGROPE) | {"original_max_position_embeddings": 64},
        ["rope_parameters"],
        {"rope_theta": 500, "partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **LONGROPE}},
    ),
    (
        "qwen3_5_text",
        {"layer_types": None, "full_attention_interval": 2},
        ["layer_types"],
        {"full_attention_interval": 2},
    ),
    ("gemma4_unified_text", {}, ["per_layer_config"], {"global_head_dim": 16, "num_global_key_value_heads": 1}),
    ("smollm3", {}, ["rope_parameters", "no_rope_layers", "layer_types", "tie_word_embeddings"], {}),
    (
        "gemma3_text",
        {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ["rope_parameters", "layer_types", "tie_word_embeddings", "hidden_activation"],
        {
            "rope_theta": 500,
            "rope_local_base_freq": 30,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
            "sliding_window_pattern": 2,
        },
    ),
]


@pytest.mark.parametrize(("family", "options", "drop", "old"), OLD_SPELLINGS)
def test_old_config_spellings(tmp_path, family, options, drop, old):
    reference = tiny_reference(family, **options)
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, drop, **old)
    assert_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("family", "changes", "length"),
    [
        ("qwen2", {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", **YARN}}, 256),
        ("phi3", {"original_max_position_embeddings": 64, **rope(rope_type="longrope", **LONGROPE)}, 64),
    ],
)
def test_the_context_under_rope_scaling(tmp_path, family, changes, length):
    edit_config(save_tiny(tmp_path, family), partial_rotary_factor=0.75, **changes)
    assert read_config(tmp_path)[2].context_length == length


def test_the_text_model_of_a_gemma_that_also_reads_pictures(tmp_path):
    text = tiny_reference("gemma3_text")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    reference.model.language_model.load_state_dict(text.model.state_dict())
    reference.save_pretrained(tmp_path)
    assert_same_logits(load(tmp_path), reference)


def test_half_precision_keeps_gemmas_small_norm_weights(tmp_path):
    reference = tiny_reference("gemma3_text").bfloat16()
    reference.model.norm.weight.data.fill_(2**-10)  # in bfloat16, 1 + this is 1
    reference.save_pretrained(tmp_path)
    model = load(tmp_path, dtype="bfloat16")
    assert (model.norm.weight == 1 + 2**-10).all()
    assert model(IDS).dtype == torch.bfloat16


def test_mistral_has_a_window_unless_it_says_null(tmp_path):
    edit_config(save_tiny(tmp_path, "mistral"), drop=["sliding_window"])
    assert [block.attention.window for block in load(tmp_path).blocks] == [4096, 4096]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bert"}, "'bert' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1, 2]}}, "short_factor must list 8"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3"}, "text_config is missing"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 8}, "8 of 4 experts"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling must be"),
        (rope(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({"model_type": "stablelm", "qk_layernorm": True}, "qk_layernorm"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "layer_types"),
        ({"hidden_act": "xielu"}, "xielu"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "48"}, "hidden_size must be"),
        ({"num_attention_heads": 0}, "num_attention_heads must be positive"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"head_dim": 15}, "pairs of channels"),
        ({"num_hidden_layers": 3}, "lacks the weight layers.2."),
        ({"num_hidden_layers": 1}, "unexpected weight layers.1."),
        ({"intermediate_size": 64}, "has shape (80, 48), not (64, 48)"),
        ({"num_key_value_heads": 4}, "k_proj"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, named, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # whose modules would run some of these
    edit_config(folder, **changes)
    assert named in refusal(folder)


# ---------------------------------------------------------------------------------------------------- weight files


@pytest.mark.parametrize(
    ("family", "junk"),
    [
        ("gpt2", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        (
            "gpt_neox",
            ["layers.0.attention.bias", "layers.0.attention.masked_bias", "layers.1.attention.rotary_emb.inv_freq"],
        ),
        ("llama", ["layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_junk_buffers_and_a_missing_prefix(tmp_path, family, junk):
    def strip(weights):
        bare = {name.split(".", 1)[1] if name.count(".") > 1 else name: tensor for name, tensor in weights.items()}
        return bare | {name: torch.ones(3, dtype=torch.bool) for name in junk}

    edit_weights(save_tiny(tmp_path, family), strip)
    assert_same_logits(load(tmp_path), tiny_reference(family))


def save_bin(reference, folder, shards=1, **options):
    reference.config.save_pretrained(folder)
    state = reference.state_dict()
    if shards == 1:
        return torch.save(state, folder / "pytorch_model.bin", **options)
    weight_map = {name: f"pytorch_model-{i % shards}.bin" for i, name in enumerate(state)}
    for file in set(weight_map.values()):
        torch.save({name: state[name] for name in state if weight_map[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("layout", ["shards", "bin", "old bin", "bin shards"])
def test_file_layouts(tmp_path, family, layout):
    reference = tiny_reference(family)
    if layout == "shards":
        reference.save_pretrained(tmp_path, max_shard_size="40KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 2
    else:
        shards = 3 if layout == "bin shards" else 1
        save_bin(reference, tmp_path, shards, _use_new_zipfile_serialization=layout != "old bin")
    model = load(tmp_path)
    assert_same_logits(model, reference)
    assert all(p.is_contiguous() and p.requires_grad for p in model.parameters())
    assert (model.head.weight is model.embed.weight) == (family == "gpt2")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_cannot_run_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch(folder / "touched")}, folder / "pytorch_model.bin")
    assert "other than tensors" in refusal(folder)
    assert not (folder / "touched").exists()


def test_a_tied_checkpoint_may_hold_only_the_head(tmp_path):
    save_tiny(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda weights: {k.replace("model.embed_tokens", "lm_head"): v for k, v in weights.items()})
    model = load(tmp_path)
    assert model.head.weight is model.embed.weight
    assert_same_logits(model, tiny_reference(tie_word_embeddings=True))


def test_a_head_that_differs_from_the_embedding_is_not_tied(folder):
    edit_config(folder, tie_word_embeddings=True)
    model = load(folder)
    assert not model.config.tied
    assert_same_logits(model, tiny_reference())


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "lm_head.weight"}, "lacks the weight lm_head.weight"),
        (lambda w: w | {"score.weight": torch.ones(2)}, "unexpected weight score.weight"),
        (lambda w: w | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "unexpected weight layers.0"),
        (lambda w: w | {"model.norm.weight": torch.ones(1)}, "norm.weight in"),
        (lambda w: w | {"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "is I8, so it is quantised"),
    ],
)
def test_wrong_weights_are_refused_by_name(folder, edit, named):
    edit_weights(folder, edit)
    assert named in refusal(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "garbage"])
def test_damaged_files_are_refused_by_name(folder, file, damage):
    if file == "pytorch_model.bin":
        torch.save(load_file(folder / "model.safetensors"), folder / file)
        (folder / "model.safetensors").unlink()
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage != "missing":
        (folder / file).write_bytes({"empty": b"", "cut": data[:-100], "garbage": b"version 1\n\xff" * 9}[damage])
    assert file in refusal(folder)


@pytest.mark.parametrize(
    ("index", "named"),
    [
        ({"weight_map": {"x": "absent.safetensors"}}, "absent.safetensors is missing"),
        ({"weight_map": {"x": "../outside.safetensors"}}, "same folder"),
        ({"weight_map": []}, "no weight_map"),
        ([], "JSON object"),
    ],
)
def test_a_bad_index_is_refused(folder, index, named):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert named in refusal(folder)


MEASURE_LOADING = """
import re, sys
from pathlib import Path
from nanobatch import load

def memory(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

before = memory("VmRSS")
size = sum(p.nbytes for p in load(sys.argv[1], "cpu")[0].parameters())
print((memory("VmHWM") - before) / size, "torch._dynamo" in sys.modules or "transformers" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_needs_little_more_than_the_weights():
    command = [sys.executable, "-c", MEASURE_LOADING, find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")]
    peak, slow_imports = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert float(peak) < 1.3
    assert slow_imports == "False"


# ----------------------------------------------------------------------------------------------- devices and dtypes


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cpu,cuda:99", "cpu,", "meta"])
def test_a_bad_device_is_refused(tiny_folder, device):
    assert "cannot use the device" in refusal(tiny_folder, device=device)


@pytest.mark.parametrize("dtype", ["float23", "int8", torch.int64])
def test_a_bad_dtype_is_refused(tiny_folder, dtype):
    assert "bfloat16" in refusal(tiny_folder, dtype=dtype)


@pytest.mark.cpu
def test_dtypes(tmp_path):
    tiny_reference().bfloat16().save_pretrained(tmp_path)
    for asked, expected in [(None, torch.float32), ("bfloat16", torch.bfloat16), (torch.float16, torch.float16)]:
        model = load(tmp_path, dtype=asked)
        assert {p.dtype for p in model.parameters()} == {model(IDS).dtype} == {expected}


@pytest.mark.parametrize(
    ("family", "saved", "expected"),
    [
        ("llama", {"dtype": "bfloat16"}, torch.bfloat16),
        ("llama", {"torch_dtype": "float16"}, torch.float16),
        ("gpt2", {}, torch.float32),
        ("gpt_neox", {"dtype": "float16"}, torch.float32),
    ],
)
def test_the_default_dtype_on_a_gpu(family_folder, family, saved, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert default_dtype(saved, read_config(family_folder(family))[1], torch.device("cuda")) == expected


@pytest.mark.cpu
def test_blocks_are_shared_out_between_devices(tiny, tiny_folder, tmp_path, monkeypatch):
    assert torch.equal(load(tiny_folder, device="cpu, cpu")(IDS), tiny[0](IDS))

    # The meta device stands in for a second GPU: it refuses to mix with the CPU's tensors, but holds no numbers.
    monkeypatch.setattr(
        "nanobatch.checkpoint.load.parse_devices", lambda _: [torch.device("cpu"), torch.device("meta")]
    )
    model = load(save_tiny(tmp_path, num_hidden_layers=4))
    assert [block.mlp.up.weight.device.type for block in model.blocks] == ["cpu", "cpu", "meta", "meta"]
    model.blocks[-1].register_forward_hook(lambda block, inputs, output: torch.zeros(output.shape))  # the way back
    kv = KVCache()
    positions = torch.arange(40).expand(2, 40)
    assert model(IDS).device == model(IDS, positions, kv.step(positions)).device == model.device
    assert [keys.device.type for keys in kv.keys.values()] == ["cpu", "cpu", "meta", "meta"]


# ----------------------------------------------------------------------------------------------- an ordinary module


@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_neox", "qwen3", "qwen3_moe", "gemma3_text", "qwen3_5_moe_text", "gemma4_text"]
)
def test_gradients_match_transformers(family_folder, family):
    with torch.inference_mode():
        model = load(family_folder(family))
    reference = tiny_reference(family).to(DEVICE)
    nn.functional.cross_entropy(model(IDS)[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).backward()
    reference(IDS, labels=IDS).loss.backward()
    assert_close(model.embed.weight.grad, reference.get_input_embeddings().weight.grad, atol=1e-5, rtol=1e-3)
    assert all(p.grad.any() for name, p in model.named_parameters() if ".experts." not in name)  # some get no token


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_copies_and_pickles(family_folder, family):
    model = load(family_folder(family))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(IDS), model(IDS))
        assert (twin.head.weight is twin.embed.weight) == model.config.tied


def test_the_model_and_its_file_are_independent(folder):
    file = folder / "model.safetensors"
    model, saved = load(folder), file.read_bytes()
    before = model(IDS)
    model.norm.weight.data *= 2
    assert file.read_bytes() == saved
    file.write_bytes(bytes(len(saved)))
    assert_close(model(IDS), 2 * before)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3_5_text", "gemma4_text"])
def test_flat_ids_padding_and_keep(family_folder, family):
    model = load(family_folder(family))
    logits = model(IDS)
    assert_close(model(IDS[0]), logits[0], atol=1e-4, rtol=1e-4)
    assert_close(model(IDS, keep=slice(-1, None)), logits[:, -1:], atol=1e-4, rtol=1e-4)
    assert_close(model(IDS[0], keep=torch.tensor([7, 3])), logits[0, [7, 3]], atol=1e-4, rtol=1e-4)
    assert model(IDS[0], keep=torch.tensor([], dtype=torch.long)).shape == (0, VOCAB_SIZE)
    positions = (torch.arange(43, device=DEVICE) - 3).clamp(min=-1).expand(2, 43)
    assert_close(model(nn.functional.pad(IDS, (3, 0)), positions)[:, 3:], logits, atol=1e-4, rtol=1e-4)


# ---------------------------------------------------------------------------------------------------- real weights

REAL = {
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n", "Ducks"]


@pytest.fixture(scope="module", params=REAL)
def real(request):
    """Our model and tokenizer, and transformers' model."""
    folder = find_checkpoint(REAL[request.param])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    return *request.getfixturevalue(request.param), reference


@torch.no_grad()
def test_real_log_probabilities_match_transformers(real):
    model, tokenizer, reference = real
    ids = torch.tensor([tokenizer.encode(" ".join(PROMPTS))], device=DEVICE)
    tolerance = 0.02 if reference.config.model_type == "gpt_neox" else 1e-3  # Pythia's logits are near 1,000
    assert_close(model(ids).log_softmax(-1), reference(ids).logits.log_softmax(-1), atol=tolerance, rtol=0)


# ------------------------------------------------------------------------------------------ greedy text, both loops


def assert_same_greedy_tokens(model, tokenizer, reference, prompts, max_new_tokens):
    """Both loops, given all the prompts at once, against transformers given one at a time. Returns the tokens."""
    settings = transformers.GenerationConfig(
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(tokenizer.eos_ids),
        pad_token_id=min(tokenizer.eos_ids),
        suppress_tokens=list(range(len(tokenizer.token_bytes), model.config.vocab_size)) or None,  # spare ids
    )
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=DEVICE)
        output = reference.to(DEVICE).generate(ids, settings, attention_mask=torch.ones_like(ids))
        expected.append(output[0, len(prompt) :].tolist())
    for loop in (generate_batch, generate):
        results = loop(model, tokenizer, [{"prompt_ids": ids} for ids in prompts], max_new_tokens=max_new_tokens)
        assert [result.token_ids for result in results] == expected, loop.__name__
    return expected


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_transformers(family_folder, family):
    # The rows cross the sliding window (8) and the ends of the engine's pages (64), and two share a whole page.
    long = IDS.flatten().tolist()
    prompts = [long[:1], long[5:12], long[20:70], long[:64], long[:70], long * 2]
    model, tokenizer = load(family_folder(family)), load_tokenizer(family_folder(family))
    tokens = assert_same_greedy_tokens(model, tokenizer, tiny_reference(family), prompts, 36)
    assert len({token for row in tokens for token in row}) > 30  # a model that repeats itself would prove little


@needs_kernels
@pytest.mark.cpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("family", "options"), VARIANTS, ids=lambda x: x if isinstance(x, str) else "-".join(x))
def test_every_block_runs_on_the_kernels_and_scores_as_transformers_does(tmp_path, monkeypatch, family, options):
    model, tokenizer = load(save_tiny(tmp_path, family, **options)), load_tokenizer(tmp_path)
    compiled, run = set(), in_c.Stretch.run

    def watched(stretch, x, *args, **more):
        if len(x) > 4:  # not the probe
            compiled.update(block.layer for block in stretch.blocks)
        return run(stretch, x, *args, **more)

    monkeypatch.setattr(in_c.Stretch, "run", watched)
    ids = IDS[0].tolist()
    [found] = score(model, tokenizer, [{"prompt_ids": ids[:1]}], [ids[1:]])
    assert compiled == set(range(model.config.n_layers)) or Runner(model).in_python is not model
    logits = tiny_reference(family, **options)(IDS[:1]).logits[0, :-1]
    assert_close(torch.tensor(found), logits.log_softmax(-1)[range(39), ids[1:]], atol=2e-4, rtol=1e-4)


def test_real_greedy_text_matches_transformers(real):
    model, tokenizer, reference = real
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    if tokenizer.has_chat_template:
        prompts.append(tokenizer.encode_chat([{"role": "user", "content": "What is 2 + 2?"}]))
    assert all(assert_same_greedy_tokens(model, tokenizer, reference, prompts, 12))
