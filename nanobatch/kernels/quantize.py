"""Linear layers whose weights and inputs are both rounded to integers, which a CPU multiplies faster than floats.

int16 is fine enough to round them as they are: linear.h says how they are scaled, so that no sum overflows.

int8 and int4 have inputs of 8 bits. That does most harm where a few numbers are far larger than the rest, as a language
model's are. So each layer is first rewritten as an equal one with flatter numbers:

    W x  =  ((W - mean) / spread) R  @  R (spread x)  +  mean x

`spread` shares each input channel's size between weight and input. R, a Hadamard rotation, mixes each group of 32
channels evenly. `mean` is what all outputs have in common, which in the head is much, and tells no tokens apart.

pack.c rounds the weights, and kernels.c runs the layer. The second half of this file does both in PyTorch.
"""

import platform
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.kernels import bindings as kernels
from nanobatch.kernels.bindings import AMX_INPUTS, GROUP, INT4, INT8, INT16, INT16_GROUP, INT16_LENGTH, PANEL
from nanobatch.kernels.build import library
from nanobatch.kernels.packed import PackedLinear, Tensors, pack

TOP = 63  # an int8 weight is within +-TOP: without VNNI, x86 adds pairs of products in 16 bits
# What int4's codes stand for. Rotated weights lie on a bell curve, so the levels are closer in its middle. They are
# within +-32, so that four pairs of products fit in 16 bits.
LEVELS = (-32, -23, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 29)
TARGETS = (-33, -31, 29)  # where a group's largest weight may go. Each is tried, and the least error wins
KINDS = {16: INT16, 8: INT8, 4: INT4}
SAMPLE = 256  # rows that `mean` and `spread` are taken from. The identity above holds for any, so a few will do
LARGEST_INPUT = 64  # the most that an input channel counts for in `spread`, as a multiple of the median one


class QuantizedLinear(PackedLinear):
    mean: Tensor
    spread: Tensor

    def __init__(self, linear: nn.Linear, bits: int, tensors: Tensors | None = None) -> None:
        super().__init__(linear, tensors or quantize([linear.weight.detach().cpu()], bits))
        self.bits = bits
        if tensors is None:
            self.to(linear.weight.device)

    @property
    def kind(self) -> int:
        return KINDS[self.bits]

    def packed(self, **more: Tensor) -> kernels.Linear:
        return super().packed(levels=level_bytes(), **more)

    def rows(self, ids: Tensor) -> Tensor:
        if self.bits == 16:
            return super().rows(ids)
        weights = (int8_weights if self.bits == 8 else int4_weights)(self.panels)[ids] * self.scales[ids, None]
        return rotated(weights)[..., : self.in_features] * self.spread + self.mean  # R is its own inverse

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        if self.bits == 16 or (x.is_cpu and library()):  # without the kernels, int16's inputs stay floats
            return super().forward(x)
        y = self.in_pytorch(x.reshape(-1, x.shape[-1]).float())
        return y.to(x.dtype).view(*x.shape[:-1], self.out_features)

    def in_pytorch(self, x: Tensor) -> Tensor:
        """What the kernels compute. It is slow, as it widens the weights for each call."""
        inputs = rotated(x * self.spread)
        steps = inputs.abs().amax(1, keepdim=True).clamp_min_(1e-20) / 127
        codes, weights = (inputs / steps).round_(), int8_weights if self.bits == 8 else int4_weights
        sums = torch.cat([F.linear(codes, weights(panels)) for panels in self.panels.split(128)], dim=1)
        y = sums[:, : self.out_features] * steps * self.scales + (x * self.mean).sum(1, keepdim=True)
        return y if self.bias is None else y + self.bias


def int16_is_faster() -> bool:
    """Than floats. ARM needs as many multiplications for it, and its server cores do them at half the rate."""
    return platform.machine().lower() in ("x86_64", "amd64") and library() is not None


def quantize(parts: Sequence[Tensor], bits: int, inputs: Tensor | None = None) -> Tensors:
    """A layer's tensors, from the rows of its matrix. inputs (N, K): some that the layer is likely to see."""
    if bits == 16:
        return pack(parts, INT16) if library() else int16_in_pytorch(torch.cat(list(parts)))
    *starts, outputs = accumulate(map(len, parts), initial=0)
    every = max(1, outputs // SAMPLE)
    sample = torch.cat([part[-start % every :: every] for start, part in zip(starts, parts, strict=True)]).double()
    mean = sample.mean(0)
    spread = floored(sample.sub_(mean).square_().mean(0).sqrt_())
    if inputs is not None:
        # The error goes as sum((spread x)^2) sum((W / spread)^2), which is least for spread = sqrt(|W| / |x|).
        power = inputs.double().square().mean(0)
        usual = power.median()
        # A text's first token has channels thousands of times the usual size. Their weights would grow to match, and
        # leave few levels for the others that share their scale.
        power = power.clamp(max=LARGEST_INPUT**2 * usual)
        # A channel that is small in so few inputs may be large in others, so each gets at least the usual size.
        spread = (spread / floored((power + 2 * usual).sqrt())).sqrt()
    # Few digits are kept, so that the order of these sums, which depends on the CPU, cannot change the model.
    shift = {"mean": mean.bfloat16().float(), "spread": spread.bfloat16().float()}
    if library() is None:
        return quantize_in_pytorch(torch.cat(list(parts)), bits, **shift) | shift
    cpu = torch.device("cpu")
    return pack(parts, KINDS[bits], levels=constant(LEVELS, cpu), targets=constant(TARGETS, cpu), **shift) | shift


def floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=1e-2 * sizes.median() + 1e-3 * sizes.mean() + 1e-12)


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def level_bytes() -> Tensor:
    return (constant(LEVELS, torch.device("cpu")) + 64).to(torch.uint8)


# ------------------------------------------------------------------------------------------------------- in PyTorch


def int16_in_pytorch(weight: Tensor) -> Tensors:
    panels, scales = [], []
    for piece in weight.split(8 * PANEL):  # a few at a time, so that the float copies stay small
        rows = F.pad(piece.float(), (0, -piece.shape[1] % AMX_INPUTS))  # (outputs, K)
        squares = torch.stack([group.square().sum(1) for group in rows.split(INT16_GROUP, dim=1)]).amax(0)
        steps = torch.maximum(rows.abs().amax(1) / 32767, (squares + 1e-30).sqrt() / INT16_LENGTH)
        scales.append(steps / steps.frexp().mantissa)  # the next power of 2, or NaN
        codes = F.pad(rows / scales[-1][:, None], (0, 0, 0, -len(rows) % PANEL)).nan_to_num_().round_().short()
        panels.append(in_panels(codes))
    return {"panels": torch.cat(panels), "scales": torch.cat(scales)}


def in_panels(codes: Tensor) -> Tensor:
    """(outputs, K) -> (panels, K * PANEL), in which the outputs take turns, four bytes each."""
    fours = codes.contiguous().view(torch.int32).view(len(codes) // PANEL, PANEL, -1)
    return fours.mT.flatten(1).view(codes.dtype)


@cache
def hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < GROUP:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix.div(GROUP**0.5)


def rotated(x: Tensor) -> Tensor:
    """(..., K) -> (..., K), filled up with zeros to whole groups."""
    groups = F.pad(x, (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    return torch.matmul(groups, hadamard(x.device)).flatten(-2)


def quantize_in_pytorch(weight: Tensor, bits: int, mean: Tensor, spread: Tensor) -> Tensors:
    panels, scales = [], []
    for piece in weight.split(8 * PANEL):  # a few at a time, so that the float copies stay small
        rows = rotated((piece.float() - mean) / spread)  # (outputs, K)
        scales.append(rows.abs().amax(1).clamp_min(1e-20) / TOP)
        rows = F.pad(rows / scales[-1][:, None], (0, 0, 0, -len(rows) % PANEL))  # within +-TOP, in whole panels
        panels.append((int8_panels if bits == 8 else int4_panels)(rows))
    return {"panels": torch.cat(panels), "scales": torch.cat(scales)}


def int8_panels(rows: Tensor) -> Tensor:
    return in_panels(rows.round_().add_(64).to(torch.uint8))


def int8_weights(panels: Tensor) -> Tensor:
    fours = panels.view(torch.int32).view(len(panels), -1, PANEL).mT.flatten(0, 1).contiguous()
    return fours.view(torch.uint8).float().sub_(64)


def int4_panels(rows: Tensor) -> Tensor:
    groups, levels = rows.unflatten(1, (-1, GROUP)), constant(LEVELS, rows.device)  # (outputs, groups, GROUP)
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    extreme = extreme.where(extreme.abs() > 1e-4, 1e-4)
    stretched = groups * (constant(TARGETS, rows.device).view(-1, 1, 1, 1) / extreme)  # (targets, ...)
    codes = torch.bucketize(stretched, (levels[:-1] + levels[1:]) / 2)
    nearest = levels[codes]
    products = (nearest * groups).sum(-1, keepdim=True)
    scales = products / nearest.square().sum(-1, keepdim=True)  # by least squares
    best = (scales * products).argmax(0, keepdim=True)  # the squared error is sum(groups^2) less this
    scales, codes = scales.take_along_dim(best, 0)[0].half(), codes.take_along_dim(best, 0)[0].to(torch.uint8)

    pairs = (codes[..., :16] | codes[..., 16:] << 4).view(torch.int32)  # (outputs, groups, 4)
    parts = (part.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).flatten(2) for part in (scales, pairs))
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=2).flatten(1)


def int4_weights(panels: Tensor) -> Tensor:
    scales, pairs = panels.unflatten(1, (-1, PANEL * (2 + GROUP // 2))).split([2 * PANEL, PANEL * GROUP // 2], dim=2)
    pairs = pairs.unflatten(2, (4, PANEL, 4)).permute(0, 3, 1, 2, 4).flatten(3)  # (panels, PANEL, groups, 16)
    codes = torch.cat([pairs & 15, pairs >> 4], dim=-1).int()
    scales = scales.contiguous().view(torch.float16).mT[..., None]  # (panels, PANEL, groups, 1)
    weights: Tensor = constant(LEVELS, panels.device)[codes] * scales
    return weights.flatten(2).flatten(0, 1)
