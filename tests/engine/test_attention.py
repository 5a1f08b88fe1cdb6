"""The engine without its kernels, as on a GPU."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
from builds import built_for, random_model, random_texts, relative_error, run_in_pieces
from scripted import random_prompts, tokens, with_eos

from nanobatch import generate, generate_batch
from nanobatch.engine import attention
from nanobatch.engine.paged import Layout
from nanobatch.engine.runner import Runner

pytestmark = pytest.mark.cpu
varlen = pytest.importorskip("torch.nn.attention.varlen")


@pytest.fixture(autouse=True)
def no_compiler():
    attention.has_flash.cache_clear()
    with built_for("pytorch"):
        yield
    attention.has_flash.cache_clear()


def test_random_models_give_what_their_python_gives():
    for seed in range(12):
        model = random_model(seed)
        texts, oracle = random_texts(model, seed), copy.deepcopy(model).double()
        assert not Runner(model).has_kernels
        for text, logits in zip(texts, run_in_pieces(model, texts, seed), strict=True):
            assert relative_error(logits, oracle(torch.tensor(text))) < 2e-5, model.config


def test_scores_past_the_range_of_float16_do_no_harm():
    chunks, (q, k, v) = [attention.Chunk([0] * 5, 0, [0], 0)], torch.randn(3, 5, 2, 16).half()
    q[..., 0] = k[..., 0] = 640
    found = attention.paged_attend(chunks, [torch.empty(1, 2 * 32 * 2 * 16).half()], 32)(0, q, k, v, None)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (q, k, v)), is_causal=True
    )
    assert relative_error(found, exact.transpose(0, 1)) < 0.03


def test_prompts_of_like_length_share_one_call(tiny, monkeypatch):
    calls, real = itertools.count(), attention.F.scaled_dot_product_attention
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", lambda *a: (next(calls), real(*a))[1])
    generate(tiny[0], with_eos(tiny[1]), random_prompts(range(20, 32)), max_new_tokens=3)
    assert next(calls) == 3 * len(tiny[0].blocks)


def test_a_gpus_padding_gives_few_shapes_and_the_same_text(tiny, monkeypatch):
    shapes, sdpa, batch_shape = set(), attention.F.scaled_dot_product_attention, attention.batch_shape
    model = copy.deepcopy(tiny[0])
    model.blocks[1].attention.window = 20
    prompts = [p | {"max_new_tokens": 50 + 9 * i} for i, p in enumerate(random_prompts([1, 3, 17, 30, 33, 70, 140]))]
    expected = generate_batch(model, with_eos(tiny[1]), prompts)

    def noting(q, k, *more):
        shapes.add((q.shape, k.shape))
        return sdpa(q, k, *more)

    monkeypatch.setattr(attention, "batch_shape", lambda chunks, _: batch_shape(chunks, torch.device("cuda")))
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", noting)
    assert tokens(generate(model, with_eos(tiny[1]), prompts)) == tokens(expected)
    assert len(shapes) < 10


def documented_varlen(
    q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size, enable_gqa, seqused_k, block_table, num_splits=None
):
    """What the docs of varlen_attn and FlashAttention promise, a row at a time. Queries are a row's last tokens."""
    assert num_splits == 1, "split keys mix up the rows: github.com/pytorch/pytorch/issues/194167"
    assert k.shape[1] % 256 == 0 and {cu_seq_q.dtype, seqused_k.dtype, block_table.dtype} == {torch.int32}
    (left, right), found = window_size, []
    for own, n_keys, table in zip(q.tensor_split(cu_seq_q[1:-1].tolist()), seqused_k, block_table, strict=True):
        assert len(own) <= max_q and n_keys <= max_k
        keys, values = (x[table].flatten(0, 1)[:n_keys].transpose(0, 1) for x in (k, v))
        age = torch.arange(n_keys - len(own), n_keys)[:, None] - torch.arange(n_keys)
        visible = ((age >= -right) | (right == -1)) & ((age <= left) | (left == -1))
        found.append(
            attention.F.scaled_dot_product_attention(own.transpose(0, 1), keys, values, visible, enable_gqa=enable_gqa)
        )
    return torch.cat(found, 1).transpose(0, 1)


def test_the_probe_trusts_only_a_flash_attention_that_runs_and_is_right(monkeypatch):
    def off_by_one(*arguments, window_size, **options):
        return documented_varlen(*arguments, window_size=(window_size[0] + (window_size[0] > 0), 0), **options)

    def mixing_long_rows(*arguments, **options):
        found = documented_varlen(*arguments, **options)
        return found.roll(1, 0) if arguments[6] > 1024 else found

    for function in documented_varlen, varlen.varlen_attn, off_by_one, mixing_long_rows:
        monkeypatch.setattr(varlen, "varlen_attn", function)
        attention.has_flash.cache_clear()
        is_right = function is documented_varlen
        with nullcontext() if is_right else pytest.warns(match="without FlashAttention"):
            assert attention.has_flash(torch.device("cpu"), torch.float32, 4, 2, 16) == is_right


@pytest.mark.parametrize("size", [32, attention.FLASH_PAGE])
def test_layers_with_heads_of_their_own_and_layers_that_read_anothers_pages(monkeypatch, size):
    windows, masks, make_mask = set(), [], attention.additive_mask

    def noting(*arguments, window_size, **options):
        windows.add((arguments[5], window_size))
        return documented_varlen(*arguments, window_size=window_size, **options)

    monkeypatch.setattr(varlen, "varlen_attn", noting)
    monkeypatch.setattr(attention, "additive_mask", lambda *a: (masks.append(a), make_mask(*a))[1])
    torch.manual_seed(0)
    T, H, heads = 41, 4, [(2, 8), (1, 24)]  # each layer's KV and D
    layers = [torch.full((2, 2 * size * KV * D), torch.nan) for KV, D in heads]
    written = [torch.randn(2, T, KV, D) for KV, D in heads]
    age = torch.arange(T)[:, None] - torch.arange(T)
    for new in slice(0, 40), slice(40, 41):
        chunk = attention.Chunk([0] * (new.stop - new.start), new.start, [1, 0], 0)
        attend = attention.paged_attend([chunk], layers, size)
        for layer, window, writes in (0, 5, True), (1, None, True), (0, 5, False), (1, None, False):
            q, (k, v) = torch.randn(T, H, heads[layer][1]), written[layer]
            found = attend(layer, q[new], *((k[new], v[new]) if writes else (None, None)), window)
            visible = (age >= 0) & (age < (window or T))
            by_head = (x.transpose(0, 1) for x in (q, k, v))
            exact = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True)
            torch.testing.assert_close(found, exact.transpose(0, 1)[new])
    if size == attention.FLASH_PAGE:
        assert windows == {(40, (4, 0)), (40, (-1, 0)), (1, (4, 0)), (1, (-1, -1))}
    else:
        assert len(masks) == 4  # one for each kind of layer in each step


def test_with_flash_attention_a_step_is_one_call_for_each_layer(tiny, monkeypatch):
    model, calls = copy.deepcopy(tiny[0]).cpu(), itertools.count()
    model.blocks[1].attention.window = 20
    monkeypatch.setattr(varlen, "varlen_attn", lambda *a, **k: (next(calls), documented_varlen(*a, **k))[1])
    layout = Layout((model.device,) * 2, torch.float32, (2 * 2 * 16,) * 2, attention.FLASH_PAGE)
    monkeypatch.setattr(Runner, "choose_layout", lambda self: layout)
    pair, prompts = (model, with_eos(tiny[1])), random_prompts([1, 200, 30, 5])
    assert tokens(generate(*pair, prompts, max_new_tokens=9)) == tokens(
        generate_batch(*pair, prompts, max_new_tokens=9)
    )
    assert next(calls) == 9 * 2
