"""Two more ways to scale RoPE. Each takes the frequencies, the config's RoPE part, and the settings of a Config."""

import math

import torch
from torch import Tensor

from nanobatch.model import Json, Key


def stretch(rope: Json, settings: Json) -> float:
    """How many times as long the context is as the texts that the model was trained on."""
    return float(Key("factor", float, None).read(rope) or settings["context_length"] / rope["trained_length"])


def long_rope(frequencies: Tensor, rope: Json, settings: Json) -> Tensor:
    """Each pair is slowed by a factor of its own."""
    slowing, trained = Key("short_factor", list).read(rope), rope["trained_length"]
    if len(slowing) != len(frequencies) or not all(type(x) in (int, float) and x > 0 for x in slowing):
        raise ValueError(f"short_factor must list {len(frequencies)} positive numbers")
    usual_scale = math.sqrt(1 + math.log(max(stretch(rope, settings), 1), trained))
    settings["rope_scale"] = Key("attention_factor", float, None).read(rope) or usual_scale
    # Beyond the trained length other factors apply, to the cached keys too.
    settings["context_length"] = min(settings["context_length"], trained)
    return frequencies / torch.tensor(slowing, device="cpu")


def yarn(frequencies: Tensor, rope: Json, settings: Json) -> Tensor:
    """As Llama 3's scaling, but the blend goes by a pair's number."""
    if "short_factor" in rope:  # an early Phi-3 has LongRoPE under this name
        return long_rope(frequencies, rope, settings)
    factor, trained = stretch(rope, settings), rope["trained_length"]
    weights = [Key(name, float, None, may_be_zero=True).read(rope) for name in ("mscale", "mscale_all_dim")]
    above, below = (1 + 0.1 * w * math.log(max(factor, 1)) for w in (weights if all(weights) else (1, 0)))
    settings["rope_scale"] = Key("attention_factor", float, None).read(rope) or above / below
    settings["context_length"] = max(settings["context_length"], int(trained * factor))
    slow = yarn_ramp(rope, len(frequencies), rope["rope_theta"], trained)
    return frequencies * (1 - slow + slow / factor)


def yarn_ramp(rope: Json, pairs: int, theta: float, trained: int) -> Tensor:
    """0 for pairs that go round 32 times or more in the trained length, rising to 1 for those that do not once."""
    turns = Key("beta_fast", float, None).read(rope) or 32, Key("beta_slow", float, None).read(rope) or 1
    first, last = (pairs * math.log(trained / (2 * math.pi * n), theta) for n in turns)  # the pair that does n turns
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
