"""Any decoder of transformers', in the shape of model.py's Transformer: its own modules, with our `attend` put in.

transformers lets a model's attention be a registered function. Ours hands q, k and v to `attend`, and the KV cache,
the scheduler, constraints and beams then work as they do for our own network. That is right only if attention is of
the plain kind and nothing else mixes tokens, which probe.py makes sure of.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Attend, Config, attend_causal, refuse_mask

ATTENTION: ContextVar[Callable[..., Tensor]] = ContextVar("attention")  # of the forward that this thread is running
BORROWING = threading.RLock()  # two engines may share a model


class Refusal(ValueError):
    """Why a model cannot run here, as the rest of a sentence about it."""


class Bridged(nn.Module):
    """Shares the weights of a transformers model, which is left as it was found between one forward and the next."""

    def __init__(self, live: nn.Module, config: Config) -> None:
        super().__init__()
        self.live: Any = live  # perhaps in a wrapper, such as PEFT's
        self.config = config
        self.keeps_logits = "logits_to_keep" in inspect.signature(self.hf.forward).parameters

    @property
    def hf(self) -> Any:
        return unwrapped(self.live)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return device

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        keep: Tensor | slice | None = None,
    ) -> Tensor:
        """As Transformer.forward. transformers wants a batch, so a flat run of tokens goes in as one row."""
        if positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device)
        elif attend is None:
            refuse_mask(positions)
        attend = attend or partial(attend_causal, positions)
        is_flat, layers, c = ids.dim() == 1, count(), self.config

        def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float | None = None, **_: Any) -> Tensor:
            if mask is not None:
                raise Refusal("makes an attention mask of its own")
            layer, D, v_dim = next(layers), q.shape[-1], v.shape[-1]
            if scaling is not None and not math.isclose(scaling, D**-0.5):
                q = q * (scaling * math.sqrt(D))
            if v_dim < D:  # as in DeepSeek's latent attention
                v = F.pad(v, (0, D - v_dim))
            q, k, v = (x[0].transpose(0, 1) if is_flat else x.transpose(1, 2) for x in (q, k, v))  # (..., heads, D)
            mixed = attend(layer, q, k, v, c.window if layer in c.windowed_layers else None)[..., :v_dim]
            return (mixed[None] if is_flat else mixed).contiguous()  # (B, T, H, D)

        ids = torch.atleast_2d(ids)
        if isinstance(keep, slice):
            keep = torch.arange(ids.shape[1], device=ids.device)[keep]
        early = {"logits_to_keep": keep} if keep is not None and self.keeps_logits else {}
        logits = run(self.hf, "nanobatch", attention, ids, position_ids=positions.clamp(min=0).expand_as(ids), **early)
        if keep is not None and not early:
            logits = logits[:, keep]
        return logits[0] if is_flat else logits


def unwrapped(live: nn.Module) -> Any:
    """The transformers model inside any wrappers. PEFT puts its layers into that, so they still run."""
    for module in live.modules():
        if hasattr(type(module), "get_input_embeddings") and hasattr(type(module), "config_class"):
            return module
    raise ValueError(f"cannot load a {type(live).__name__}; give a Hub name, a folder or a transformers model")


def run(hf: Any, name: str, attention: Callable[..., Tensor], ids: Tensor, **inputs: Any) -> Tensor:
    """The logits of a forward in which `attention` is called for each layer. name: what transformers knows it by."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, call_attention)
    token = ATTENTION.set(attention)
    try:
        with borrowed(hf, name):
            logits: Tensor = hf(input_ids=ids, use_cache=False, return_dict=True, **inputs).logits
    finally:
        ATTENTION.reset(token)
    return logits.to(ids.device)


@contextmanager
def borrowed(model: nn.Module, attention: str | None) -> Iterator[None]:
    """For one forward, switch dropout off and name the attention function."""
    from transformers import PreTrainedModel

    with BORROWING:
        modules = list(model.modules())
        training = [module for module in modules if module.training]
        configs = [module.config for module in modules if isinstance(module, PreTrainedModel)] if attention else []
        before = [config._attn_implementation for config in configs]
        try:
            for module in training:
                module.training = False
            for config in configs:
                config._attn_implementation = attention
            yield
        finally:
            for module in training:
                module.training = True
            for config, name in zip(configs, before, strict=True):
                config._attn_implementation = name


@contextmanager
def standing_in(forwards: dict[nn.Module, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """For one forward, these modules run these functions in place of their own, unless a user has patched them."""
    with BORROWING if forwards else nullcontext():
        free = [module for module in forwards if "forward" not in vars(module)]
        try:
            for module in free:
                vars(module)["forward"] = forwards[module]
            yield
        finally:
            for module in free:
                vars(module).pop("forward", None)


def call_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls. query is (B, H, T, D); key and value are (B, KV, T, D)."""
    if (attention := ATTENTION.get(None)) is None:
        raise RuntimeError("nanobatch is running this model in another thread; wait until it has finished")
    return attention(query, key, value, attention_mask, **options), None
