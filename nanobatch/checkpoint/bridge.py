"""Any decoder of transformers', in the shape of model.py's Transformer: its own modules, with our `attend` put in.

transformers lets a model's attention be a registered function. Ours hands q, k and v to `attend`, and the KV cache,
the scheduler, constraints and beams then work as they do for our own network. That is right only if attention is of
the plain kind and nothing else mixes tokens, which probe.py makes sure of.
"""

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.checkpoint.devices import MODEL_LOCK
from nanobatch.model import Attend, Config, attend_causal, refuse_mask

T = TypeVar("T")

ATTENTION: ContextVar[Callable[..., Tensor]] = ContextVar("attention")  # of the forward that this thread is running


class Refusal(ValueError):
    """Why a model cannot run here, as the rest of a sentence about it."""


class Bridged(nn.Module):
    """Shares the weights of a transformers model, which is left as it was found between one forward and the next."""

    way = "bridged"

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
        after_block: Callable[[int, Tensor], Tensor] | None = None,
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
        position_ids = positions.clamp(min=0).expand_as(ids)
        forward = partial(run, self.hf, "nanobatch", attention, ids, position_ids=position_ids, **early)
        with MODEL_LOCK:
            logits = with_forwards(self.followed_by(after_block, is_flat) if after_block else {}, forward)
        if keep is not None and not early:
            logits = logits[:, keep]
        return logits[0] if is_flat else logits

    def decoder_layers(self) -> nn.ModuleList | None:
        """The list of blocks, whatever this family calls it."""
        lists = (module for module in self.hf.get_decoder().modules() if isinstance(module, nn.ModuleList))
        return next((layers for layers in lists if len(layers) == self.config.n_layers), None)

    def followed_by(
        self, after_block: Callable[[int, Tensor], Tensor], is_flat: bool
    ) -> dict[nn.Module, Callable[..., Any]]:
        """For each block, a forward that passes its output through after_block."""
        if (blocks := self.decoder_layers()) is None:
            raise ValueError(f"hooks need a list of blocks, which this {self.hf.config.model_type} model lacks")

        def forward(layer: int, own: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
            output = own(*arguments, **options)
            x = output if isinstance(output, Tensor) else output[0]  # (B, T, C); some families return a tuple
            x = after_block(layer, x[0])[None] if is_flat else after_block(layer, x)
            return x if isinstance(output, Tensor) else (x, *output[1:])

        return {block: partial(forward, layer, block.forward) for layer, block in enumerate(blocks)}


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
    context = copy_context()
    context.run(ATTENTION.set, attention)
    forward = partial(context.run, hf, input_ids=ids, use_cache=False, return_dict=True, **inputs)
    logits: Tensor = for_inference(hf, name, forward).logits
    return logits.to(ids.device)


def for_inference(model: nn.Module, attention: str | None, call: Callable[[], T]) -> T:
    """call(), with dropout switched off and the attention function named."""
    from transformers import PreTrainedModel

    with MODEL_LOCK:
        modules = list(model.modules())
        training = [module for module in modules if module.training]
        configs = [module.config for module in modules if isinstance(module, PreTrainedModel)] if attention else []
        before = [config._attn_implementation for config in configs]

        def switch(on: bool) -> None:
            for module in training:
                module.training = not on
            for config, name in zip(configs, before, strict=True):
                config._attn_implementation = attention if on else name

        return while_switched(switch, call)


def with_forwards(forwards: dict[nn.Module, Callable[..., Any]], call: Callable[[], T]) -> T:
    """call(), while these modules run these functions in place of their own `forward`."""
    if not forwards:
        return call()
    with MODEL_LOCK:
        before = {module: vars(module).get("forward") for module in forwards}

        def switch(on: bool) -> None:
            for module, forward in (forwards if on else before).items():
                if forward is None:
                    vars(module).pop("forward", None)
                else:
                    vars(module)["forward"] = forward

        return while_switched(switch, call)


def while_switched(switch: Callable[[bool], None], call: Callable[[], T]) -> T:
    """The model is the user's, so it is switched back even if Ctrl-C strikes halfway through doing so."""
    try:
        switch(True)
        result = call()
        switch(False)
    except BaseException:
        switch(False)
        raise
    return result


def call_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls. query is (B, H, T, D); key and value are (B, KV, T, D)."""
    if (attention := ATTENTION.get(None)) is None:
        raise RuntimeError("nanobatch is running this model in another thread; wait until it has finished")
    return attention(query, key, value, attention_mask, **options), None
