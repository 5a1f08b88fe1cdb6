"""Whether a transformers model can run over our KV cache. One that cannot is refused by name, never run wrongly.

check_kind  what its class and its config give away
survey      one run that notes what each layer asks of attention
probe       its own forward against ours, fed in padded steps; and whether anything but attention mixes tokens
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.checkpoint.bridge import Bridged, Refusal, for_inference, run, unwrapped
from nanobatch.checkpoint.devices import MODEL_LOCK, OLD_MPS, is_unsupported_mps
from nanobatch.checkpoint.files import gist
from nanobatch.kvcache import KVCache
from nanobatch.model import Config, attend_causal

# Arguments of transformers' attention functions that leave the result alone, or that the mask says again.
HARMLESS = {"position_ids", "cache_position", "use_cache", "sliding_window", "is_causal", "return_dict"}
HARMLESS |= {"output_router_logits", "output_hidden_states"}
CAUSES = {"softcap": "soft-caps its attention scores", "s_aux": "has attention sinks"}


@torch.no_grad()
def bridge(live: nn.Module) -> Bridged:
    hf = unwrapped(live)
    try:
        check_kind(type(hf), hf.config)
        check_wrapper(live)
        if is_unsupported_mps(hf.device):
            raise Refusal(f"is on MPS rather than on the CPU, and {OLD_MPS}")
        with MODEL_LOCK:
            config, rounding = survey(hf)
            model = Bridged(live, config)
            probe(model, precision=max(rounding, 1e-4))
    except Refusal as cause:
        raise refused(hf.config.model_type, cause) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model may fail in any way on an attention that it did not foresee
        raise refused(hf.config.model_type, f"fails with another attention than its own ({gist(error)})") from error
    return model


def refused(model_type: str, cause: object) -> ValueError:
    return ValueError(f"this {model_type} model {cause}, so it cannot run here; use transformers' own generate for it")


def check_kind(kind: Any, config: Any) -> None:
    """What the class and the config give away, before any weights are at hand."""
    text = config.get_text_config()
    if config.is_encoder_decoder or not kind.can_generate():
        raise Refusal(f"is a {kind.__name__} and no causal language model, such as AutoModelForCausalLM gives")
    if getattr(text, "attn_logit_softcapping", None):
        raise Refusal(CAUSES["softcap"])
    if getattr(text, "alibi", None) or config.model_type in ("bloom", "mpt"):
        raise Refusal("has ALiBi positions")
    kinds = set(getattr(text, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention", "attention"}:
        raise Refusal(f"has recurrent or other layers that are no plain attention ({', '.join(sorted(others))})")
    if not kinds and getattr(kind, "_is_stateful", False):
        raise Refusal("has recurrent layers")


def check_wrapper(live: nn.Module) -> None:
    for settings in getattr(live, "peft_config", {}).values():
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise Refusal("has an adapter that adds tokens to the prompt, or that acts on only a part of it")


def context_length(config: Any) -> int:
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or 2048
    rope = getattr(text, "rope_parameters", None) or {}
    for part in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        if part.get("rope_type") == "longrope":  # beyond it, the angles depend on the longest row of the batch
            return int(min(length, part["original_max_position_embeddings"]))
        if part.get("rope_type") == "yarn" and part.get("factor"):
            length = max(length, part["factor"] * part["original_max_position_embeddings"])
    return int(length)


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
            if not (is_off or option in HARMLESS or option == "scaling"):
                raise Refusal(CAUSES.get(option, f"gives its attention the argument {option}"))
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
    if not shapes:
        raise Refusal("has no attention that transformers lets others replace")
    if len(shapes) < text.num_hidden_layers:
        raise Refusal("has recurrent or other layers that are no plain attention")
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
    if not own.isfinite().all():
        raise Refusal(f"gives logits that are not finite in {model.hf.dtype}")

    cache, steps = KVCache(), []
    for step in positions.tensor_split([T // 3, T - 2, T - 1]):  # a prefill in two chunks and two decodes
        padded = F.pad(step, (1, 0), value=-1)[None]
        steps.append(model(ids[padded], padded, cache.step(padded), keep=slice(1, None))[0])

    def perturbed(layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        q, k, v = (x + x * precision * torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in (q, k, v))
        return attend_causal(positions, layer, q, k, v, window)

    # How far may rounding alone move the logits? That differs a thousandfold between models, so it is measured.
    own, stepped, plain, noisy = (
        logits.float() - logits.float().mean(-1, keepdim=True)
        for logits in (own, torch.cat(steps), model(ids), model(ids, positions, perturbed))
    )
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


def distance(a: Tensor, b: Tensor) -> float:
    """Relative, and of the typical token, as rounding may send the odd one to another expert. Each is (T, ...)."""
    a, b = a.flatten(1).float(), b.flatten(1).float()
    return float(((a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-20)).cpu().quantile(0.5))
