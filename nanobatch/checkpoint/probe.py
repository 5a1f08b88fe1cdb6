"""Which way a transformers model can run here. One that can run in neither is refused by name, never run wrongly.

over our KV cache     `survey` notes what each layer asks of attention. `probe` holds ours, fed in padded steps, to the
                      model's own forward, and sees whether anything but attention mixes tokens
over its own cache    `steps_differ_by` holds each manner of batching to its own forward, until one is right
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, product
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.checkpoint.bridge import Bridged, Refusal, for_inference, run, unwrapped, with_forwards
from nanobatch.checkpoint.devices import MODEL_LOCK, OLD_MPS, is_unsupported_mps
from nanobatch.checkpoint.files import gist
from nanobatch.checkpoint.own_cache import OwnCache, tensors_in
from nanobatch.kernels.memory import is_out_of_memory
from nanobatch.kvcache import KVCache
from nanobatch.model import Config, attend_causal

# Arguments of transformers' attention functions that leave the result alone, or that the mask says again.
HARMLESS = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal", "return_dict"}
HARMLESS |= {"output_router_logits", "output_hidden_states", "scaling"}
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Five rows' lengths after each step: prefill, decode, three tokens at once, and decode once the longest row has left.
STEPS = [(0, 0, 0, 0, 0), (9, 1, 3, 3, 3), (10, 2, 4, 4, 4), (13, 5, 7, 7, 7), (13, 6, 8, 8, 8)]


@torch.no_grad()
def bridge(live: nn.Module, rounding: float = 0.0) -> Bridged:
    """rounding: how coarse its arithmetic is, if it is quantised."""
    hf = unwrapped(live)
    try:
        check_kind(live, hf)
        with MODEL_LOCK:
            with may_fail():
                return over_our_cache(live, rounding)
            return over_its_own_cache(live, rounding)
    except Refusal as cause:
        raise refused(hf.config.model_type, cause) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise refused(hf.config.model_type, f"fails on a few tokens of text ({gist(error)})") from error


@contextmanager
def may_fail() -> Iterator[None]:
    """A model may fail in any way on what it did not foresee. Then the next way is tried."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def refused(model_type: str, cause: object) -> ValueError:
    return ValueError(f"this {model_type} model {cause}, so it cannot run here; use transformers' own generate for it")


def check_kind(live: nn.Module, hf: Any) -> None:
    """What shows without running it."""
    if hf.config.is_encoder_decoder or not hf.can_generate():
        raise Refusal(f"is a {type(hf).__name__} and no causal language model, such as AutoModelForCausalLM gives")
    for settings in getattr(live, "peft_config", {}).values():
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise Refusal("has an adapter that adds tokens to the prompt, or that acts on only a part of it")
    if is_unsupported_mps(hf.device):
        raise Refusal(f"is on MPS rather than on the CPU, and {OLD_MPS}")


def context_length(config: Any) -> int:
    text = config.get_text_config()
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    length = next(filter(None, (getattr(text, name, None) for name in names)), 2**17)  # Mamba and BLOOM name no limit
    rope = getattr(text, "rope_parameters", None) or {}
    for part in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        if part.get("rope_type") == "longrope":  # beyond it, the angles depend on the longest row of the batch
            return int(min(length, part["original_max_position_embeddings"]))
        if part.get("rope_type") == "yarn" and part.get("factor"):
            length = max(length, part["factor"] * part["original_max_position_embeddings"])
    return int(length)


# ------------------------------------------------------------------------------------------------- over our KV cache


def over_our_cache(live: nn.Module, rounding: float) -> Bridged:
    hf = unwrapped(live)
    kinds = set(getattr(hf.config.get_text_config(), "layer_types", None) or [])
    if kinds - {"full_attention", "sliding_attention", "attention"}:
        raise Refusal("has recurrent or other layers that are no plain attention")
    config, own_rounding = survey(hf)
    model = Bridged(live, config)
    probe(model, precision=max(rounding, own_rounding, 1e-4))
    return model


def last_rows_of_mask(mask_function: Callable[..., Tensor], config: Any, **_: Any) -> Tensor:
    """In place of a mask: what the last two tokens of a full context would see, (2, context). No probe is so long."""
    keys = torch.arange(context_length(config), device="cpu")
    return mask_function(keys[:1], keys[:1], keys[-2:, None], keys[None]).expand(2, -1)


def survey(hf: Any) -> tuple[Config, float]:
    """The sizes and the window of each layer's attention. They are watched, as configs spell them in many ways.

    So is how coarsely the model rounds: under autocast, that is more than the dtype of its weights says.
    """
    from transformers import AttentionMaskInterface

    shapes, windows, dtypes = [], [], {hf.dtype}

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        for option, value in options.items():
            is_off = value is None or (not isinstance(value, Tensor) and not value)
            if not (is_off or option in HARMLESS):
                raise Refusal(f"gives its attention the argument {option}")  # such as a soft cap, or sinks
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.dim() != 2:
            raise Refusal("makes an attention mask of its own")
        keys, seen = torch.arange(mask.shape[1], device=mask.device), int(mask[1].sum())
        if not torch.equal(mask, (keys <= keys[-2:, None]) & (keys > keys[-2:, None] - seen)):
            raise Refusal("has attention that is neither causal nor a sliding window")
        shapes.append((q.shape[1], k.shape[1], q.shape[-1], max(k.shape[-1], v.shape[-1])))
        windows.append(seen if seen < len(keys) else None)
        dtypes.update((q.dtype, k.dtype, v.dtype))
        return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[-1])

    AttentionMaskInterface.register("nanobatch_survey", last_rows_of_mask)  # a name without one gets no masks
    ids = torch.zeros(1, 3, dtype=torch.long, device=hf.get_input_embeddings().weight.device)
    logits = run(hf, "nanobatch_survey", attention, ids, attention_mask=torch.ones_like(ids))
    text = hf.config.get_text_config()
    if len(shapes) < text.num_hidden_layers:
        raise Refusal("has layers without an attention that transformers lets others replace")
    if len(set(shapes)) > 1 or shapes[0][2] != shapes[0][3] or len(set(windows) - {None}) > 1:
        raise Refusal("has heads or windows of several sizes")
    config = Config(
        vocab_size=logits.shape[-1],
        context_length=context_length(text),
        width=text.hidden_size,
        n_layers=len(shapes),
        n_heads=shapes[0][0],
        n_kv_heads=shapes[0][1],
        head_dim=shapes[0][2],
        mlp_width=0,  # what lies outside attention is transformers' business
        qkv_bias=any(name.endswith("bias") for name, _ in hf.named_parameters()),  # it may have one: see cache_dtype
        window=next(filter(None, windows), None),
        windowed_layers=tuple(layer for layer, window in enumerate(windows) if window),
    )
    return config, max(torch.finfo(dtype).eps for dtype in dtypes)


def probe(model: Bridged, precision: float) -> None:
    """Hold the model, fed in padded steps over a KV cache, to its own forward."""
    T, device = min(12, model.config.context_length), model.device
    generator = torch.Generator().manual_seed(0)  # our own, so that the caller's random numbers stay the same
    ids = torch.randint(min(model.config.vocab_size, 5000), (T,), generator=generator, device="cpu").to(device)
    positions = torch.arange(T, device=device)
    forward = partial(model.live, input_ids=ids[None], use_cache=False, return_dict=True)
    own = for_inference(model.live, None, forward).logits[0].to(device)

    cache, steps = KVCache(), []
    for step in positions.tensor_split([T // 3, T - 2, T - 1]):  # a prefill in two chunks and two decodes
        padded = F.pad(step, (1, 0), value=-1)[None]
        steps.append(model(ids[padded], padded, cache.step(padded), keep=slice(1, None))[0])

    def perturbed(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        q, k, v = (x + x * precision * torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in (q, k, v))
        return attend_causal(positions, layer, q, k, v, window)

    # How far may rounding alone move the logits? That differs a thousandfold between models, so it is measured.
    own, stepped, plain, noisy = map(centred, (own, torch.cat(steps), model(ids), model(ids, positions, perturbed)))
    is_close = distance(stepped, own) <= 4 * (precision + distance(noisy, plain))
    if not is_close or not order_moves_by(model, ids) <= 8 * precision:
        raise Refusal("gives other logits over a KV cache than by itself, as recurrent layers and ALiBi do")


def order_moves_by(model: Bridged, ids: Tensor) -> float:
    """Outside attention, a token must know nothing of the others. So with attention's answers replayed, a backward run
    must repeat the forward one. Rounding hardly enters, which makes this the sharper test in half precision."""
    positions = torch.arange(len(ids), device=ids.device)
    recorded: list[tuple[Tensor, Tensor]] = []
    moves = []

    def record(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        mixed = attend_causal(positions, layer, q, k, v, window)
        recorded.append((torch.cat([q, k, v], dim=1), mixed.clone()))
        return mixed

    def replay(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        heads, mixed = recorded[layer]
        moves.append(distance(torch.cat([q, k, v], dim=1).flip(0), heads))
        return mixed.flip(0)

    forward, backward = model(ids, positions, record), model(ids.flip(0), positions.flip(0), replay)
    return max(distance(backward.flip(0), forward), *moves)


def distance(a: Tensor, b: Tensor, quantile: float = 0.5) -> float:
    """Relative, and of the typical token, as rounding may send the odd one to another expert. Each is (T, ...)."""
    a, b = a.flatten(1).float(), b.flatten(1).float()
    return float(((a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-20)).cpu().quantile(quantile))


def centred(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(-1, keepdim=True)


# ------------------------------------------------------------------------------------------------ over its own cache


def over_its_own_cache(live: nn.Module, rounding: float) -> OwnCache:
    hf = unwrapped(live)
    text, embedding = hf.config.get_text_config(), hf.get_input_embeddings()
    device, generator = embedding.weight.device, torch.Generator().manual_seed(0)
    shape = len(STEPS[-1]), max(STEPS[-1])
    ids = torch.randint(min(embedding.weight.shape[0], 5000), shape, generator=generator, device="cpu").to(device)
    prefill = partial(live, use_cache=True, return_dict=True)
    one, nine = (for_inference(live, None, partial(prefill, input_ids=ids[:1, :n])) for n in (1, 9))
    cache_name = next((name for name in CACHE_NAMES if one.get(name) is not None), None)
    n_layers = getattr(text, "num_hidden_layers", 1)
    config = Config(one.logits.shape[-1], context_length(text), embedding.weight.shape[1], n_layers, 1, 1, 1, 0)
    model = OwnCache(live, config, cache_name)
    small, large = (sum(tensor.nbytes for tensor in tensors_in(output.get(cache_name))) for output in (one, nine))
    model.state_bytes, model.token_bytes = small, (large - small) // 8

    own = centred(model(ids))  # (rows, T, V)
    if not own.isfinite().all():
        raise Refusal(f"gives logits that are not finite in {hf.dtype}")
    precision = max(rounding, torch.finfo(hf.dtype).eps, 1e-5 if device.type == "cpu" else 1e-3)

    def perturbed(embed: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        nonlocal precision
        if torch.is_autocast_enabled(device.type):  # which may be so only within its forward
            precision = max(precision, torch.finfo(torch.get_autocast_dtype(device.type)).eps)
        x = embed(*arguments, **options)
        return x + x * precision * torch.randn(x.shape, generator=generator, device="cpu").to(x)

    noisy = centred(with_forwards({embedding: partial(perturbed, embedding.forward)}, partial(model, ids)))
    quantile = 1.0 if precision <= 1e-5 else 0.5
    allowed = 4 * (precision + distance(noisy.flatten(0, 1), own.flatten(0, 1), quantile))
    # Past floor_scale, Llama 4 scales its queries by their column in the cache, padding and all. No probe is so long.
    longest = getattr(text, "floor_scale", config.context_length + 1)
    continues = [False] if forgets_state(model, ids[:1]) else [True, False]
    manners = list(product((True, False), (longest, 0), continues))  # the fastest first
    # If none is as near as rounding explains, the model's formulas for one token and for many may round differently.
    for limit, (model.batches, model.pads_below, model.continues) in product((allowed, 1e-3), manners):
        with may_fail():
            if limit >= allowed and steps_differ_by(model, ids, own, quantile) <= limit:
                return model
    if distance(centred(model(ids[:, :3])).flatten(0, 1), own[:, :3].flatten(0, 1), quantile) > allowed:
        raise Refusal("is not causal: a token's logits depend on the tokens after it")
    raise Refusal("gives other logits over its own cache than without one")


def forgets_state(model: OwnCache, ids: Tensor) -> bool:
    """Mamba's layers begin afresh if they get several tokens at once. On a short text, coarse rounding hides that.
    It cannot hide that their state makes no difference at all."""
    logits = []
    for shift in 0, 100:
        cache = model.call(input_ids=ids[:, :2], use_cache=True).get(model.cache_name)
        states = [getattr(layer, "recurrent_states", None) for layer in getattr(cache, "layers", [])]
        if not [state.add_(shift) for state in tensors_in(states)]:
            return False
        logits.append(model.call(input_ids=ids[:, 2:4], use_cache=True, **{str(model.cache_name): cache}).logits)
    return torch.equal(*logits)


def steps_differ_by(model: OwnCache, ids: Tensor, own: Tensor, quantile: float) -> float:
    """How far the worst of STEPS is from the model's own logits."""
    states: list[dict[str, Any]] = [{} for _ in ids]
    distances = []
    for starts, ends in pairwise(STEPS):
        spans = [(row, start, end) for row, (start, end) in enumerate(zip(starts, ends, strict=True)) if start < end]
        chunk: Any = partial(SimpleNamespace, hooked=None, owns_state=False)
        chunks = [chunk(ids=ids[row, a:b].tolist(), start=a, n_logits=b - a, state=states[row]) for row, a, b in spans]
        expected = torch.cat([own[row, a:b] for row, a, b in spans])
        distances.append(distance(centred(model.run_chunks(chunks)), expected, quantile))
    return float(torch.tensor(distances, device="cpu").max())  # unlike max(), this keeps a NaN
