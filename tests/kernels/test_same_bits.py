"""Every CPU and compiler writes the same tokens and log-probabilities, to the bit. So a digest of them is a constant.

The digests say nothing of what is right, which test_kernels.py checks. If you change the arithmetic on purpose, put the
new ones here, and see that .ci/arm agrees.
"""

import hashlib
import json
import math
import random

import pytest
import torch
from builds import BUILDS, built_for, needs_kernels, run_in_pieces
from safetensors.torch import save_file
from tiny import EXPERTS, FAMILIES, VOCAB_SIZE, save_tokenizer

from model import FAMILIES as SETTINGS
from model import make_config
from nanobatch import generate, load
from nanobatch.models.variants import VariantConfig

pytestmark = [needs_kernels, pytest.mark.cpu]

DIGESTS = {
    "float": "b428aec0fe0943e3",
    "int16": "296dad9e32ea20f5",
    "int8": "d6daf96fa9aa017d",
    "int4": "3e34a4e95cd38c10",
    "gelu": "5373761152294ab8",
    "gelu_new": "2063df85266ccbac",
    "relu": "fe16a3e801088862",
    "qwen3_moe": "5ae93f6658dbace6",
    "qwen3_5_moe_text": "efd45e323f73bb05",
    "gemma4_text": "eed260f9e2a01e96",
}
ROWS = [
    {"prompt": "the tide is in and " * 25, "logprobs": 3},  # more than one span of attention
    {"prompt": "Hello", "temperature": 0.8, "seed": 1},
    {"prompt": "yes", "temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 2},
    {"prompt": "no", "temperature": 1.0, "regex": r"[a-z]{4}-\d+", "repetition_penalty": 1.2, "seed": 3},
    {"prompt": "there is", "num_beams": 3},
    {"prompt": "true or", "choices": ["false", "not true", "not"]},
]


@pytest.fixture(params=BUILDS, autouse=True)
def build(request):
    with built_for(request.param):
        yield


def noise(name, shape):
    """torch.randn itself differs from CPU to CPU."""
    whole = torch.frombuffer(bytearray(random.Random(name).randbytes(2 * math.prod(shape))), dtype=torch.int16)
    values = whole.view(shape) / 2**17  # within +-1/4
    return values + 1 if "norm.weight" in name else values


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def save_llama(folder, hidden, C=72):
    shapes = {"model.embed_tokens": (VOCAB_SIZE, C), "model.norm": (C,), "lm_head": (VOCAB_SIZE, C)}
    block = {"input_layernorm": (C,), "post_attention_layernorm": (C,)}
    block |= {f"self_attn.{name}_proj": (C if name in "qo" else C // 2, C) for name in "qkvo"}
    block |= {"mlp.gate_proj": (hidden, C), "mlp.up_proj": (hidden, C), "mlp.down_proj": (C, hidden)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    weights = {f"{name}.weight": noise(f"{name}.weight", shape).bfloat16() for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 512, "eos_token_id": 1}
    config |= {"hidden_size": C, "intermediate_size": hidden, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)


@pytest.mark.filterwarnings("ignore:some constrained rows")
@pytest.mark.parametrize(
    ("quantize", "trainable"), [(None, True), *((q, False) for q in (None, "int16", "int8", "int4"))]
)
def test_results(tmp_path, quantize, trainable):
    # int16 gets more than one group, and heads whose keys it can hold.
    save_llama(tmp_path, **{"hidden": 300, "C": 96} if quantize == "int16" else {"hidden": 150})
    model, tokenizer = load(tmp_path, device="cpu", quantize=quantize, trainable=trainable)
    results = generate(model, tokenizer, ROWS, max_new_tokens=12, logprobs=0)
    assert all(result.token_ids and not result.error for result in results)
    found = [(r.token_ids, r.logprobs, r.sampling_logprobs, r.top_logprobs, r.choice_probs) for r in results]
    assert digest(repr(found).encode()) == DIGESTS[quantize or "float"]


@pytest.mark.parametrize(
    ("activation", "switches"),
    [
        ("gelu", {"parallel": True, "qkv_bias": True, "mlp_bias": True, "rope_frequencies": (1, 0.1, 0.01)}),
        ("gelu_new", {"scale_by_layer": True, "tied": True, "out_bias": True}),
        ("relu", {"qk_norm": True, "post_norms": True, "scale_embedding": True, "window": 9, "windowed_layers": (0,)}),
    ],
)
def test_logits_under_the_other_switches(activation, switches):
    sizes = {"width": 45, "n_layers": 2, "n_heads": 3, "n_kv_heads": 1, "head_dim": 22, "mlp_width": 77}
    assert digest_of_logits(VariantConfig(101, 64, activation=activation, **sizes, **switches)) == DIGESTS[activation]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "gemma4_text"])
def test_logits_of_experts_and_recurrent_layers(family):
    raw = FAMILIES[family][1] | {"model_type": family, "vocab_size": VOCAB_SIZE}
    if family == "gemma4_text":
        raw |= EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
    assert digest_of_logits(make_config(raw, SETTINGS[family])) == DIGESTS[family]


def digest_of_logits(config):
    model = config.make_network().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(noise(name, parameter.shape))
    logits, again = (run_in_pieces(model, [list(range(40))], seed)[0] for seed in (0, 1))
    assert logits.isfinite().all() and torch.equal(logits, again)
    return digest(logits.numpy().tobytes())
