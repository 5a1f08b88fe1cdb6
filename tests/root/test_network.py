"""model.py and kvcache.py on their own, held to transformers on tiny random checkpoints."""

import json
from functools import cache

import pytest
import torch
from tiny import DEVICE, LESSON, save_tiny, tiny_reference
from torch.testing import assert_close

from kvcache import KVCache
from model import from_pretrained

IDS = torch.randint(3, 300, (2, 40), generator=torch.Generator().manual_seed(0)).to(DEVICE)  # past the tiny windows


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("family", LESSON)
def test_from_pretrained_gives_transformers_logits(folder_of, family):
    expected = tiny_reference(family).to(DEVICE)(IDS).logits
    assert_close(from_pretrained(folder_of(family), DEVICE)(IDS), expected, atol=2e-4, rtol=2e-4)


def test_shards_in_half_precision(tmp_path):
    reference = tiny_reference().bfloat16()
    reference.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len([*tmp_path.glob("*.safetensors")]) > 1
    expected = tiny_reference()
    expected.load_state_dict(reference.state_dict())  # rounded weights, but RoPE's frequencies in float32
    assert_close(from_pretrained(tmp_path)(IDS.cpu()), expected(IDS.cpu()).logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"model_type": "mamba"}, "'mamba' is not supported"), ({"num_hidden_layers": 3}, "layers.2"),
     ({"intermediate_size": 96}, "size mismatch")],
)  # fmt: skip
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, words):
    path = save_tiny(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=words):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("mask", [[[1, 1, 1], [1, 1, 1]], [[0, 0, 1], [1, 1, 1]], [[1, 1, 0]], [[True, True, False]]])
def test_an_attention_mask_is_refused_with_the_way_to_positions(folder_of, mask):
    model, mask = from_pretrained(folder_of("llama"), DEVICE), torch.tensor(mask, device=DEVICE)
    ids = IDS[: len(mask), :3]
    with pytest.raises(ValueError, match="attention mask") as refusal:
        model(ids, mask)
    positions = eval(str(refusal.value).partition("pass ")[2], {"mask": mask})
    for logits, row, real in zip(model(ids, positions), ids, mask.bool(), strict=True):
        assert_close(logits[real], model(row[real]), atol=1e-4, rtol=1e-4)


def test_the_shortest_positions_are_no_mask(folder_of):
    model = from_pretrained(folder_of("llama"), DEVICE)
    for n in (1, 2):
        positions = torch.arange(n, device=DEVICE).expand(2, n)
        assert_close(model(IDS[:, :n], positions), model(IDS[:, :n]), atol=1e-4, rtol=1e-4)


def feed(model, steps):
    """Feed each row of IDS as many tokens in each step as `steps` says; return every row's logits, and all of them."""
    kv, fed, rows, everything = KVCache(), [0, 0], [[], []], []
    for counts in steps:
        width = max(counts)
        positions = torch.tensor([[-1] * (width - n) + [*range(i, i + n)] for i, n in zip(fed, counts, strict=True)])
        positions = positions.to(DEVICE)
        logits = model(IDS.gather(1, positions.clamp(min=0)), positions, kv.step(positions))
        everything.append(logits.flatten())
        for row, n in enumerate(counts):
            rows[row].append(logits[row, width - n :])
            fed[row] += n
    return [torch.cat(row) for row in rows], torch.cat(everything)


@pytest.mark.parametrize("family", LESSON)
@torch.no_grad()
def test_the_cache_matches_a_plain_forward_whatever_the_padding(folder_of, family):
    model = from_pretrained(folder_of(family), DEVICE)
    rows, _ = feed(model, [(2, 12), (1, 1), (11, 1), (0, 3), (1, 0), *[(1, 1)] * 15, (10, 0)])
    for cached, plain in zip(rows, model(IDS), strict=True):
        assert_close(cached, plain[: len(cached)], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_padding_gives_no_nan_in_half_precision(folder_of, dtype):
    _, everything = feed(from_pretrained(folder_of("mistral"), DEVICE).to(dtype), [(0, 2), (1, 30), (1, 1), (0, 1)])
    assert everything.isfinite().all()


@torch.no_grad()
def test_the_cache_is_not_copied_in_every_step(folder_of):
    model, kv, buffers = from_pretrained(folder_of("llama"), DEVICE), KVCache(), []
    for position in torch.arange(100, device=DEVICE).view(100, 1, 1):
        model(IDS[:1, :1], position, kv.step(position))
        buffers.append(kv.keys[0])
    assert len({id(buffer) for buffer in buffers}) < 12
