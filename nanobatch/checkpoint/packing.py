"""Reading a checkpoint straight into packed or quantised layers, so that its weights never exist as float32."""

import copy
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from nanobatch.checkpoint.reader import Reader, linears_of
from nanobatch.kernels.packed import PackedEmbedding, PackedLinear, Tensors, pack_floats
from nanobatch.kernels.quantize import QuantizedLinear, quantize
from nanobatch.kvcache import KVCache
from nanobatch.model import Attend, Rope, Transformer
from nanobatch.models.variants import CachedTransformer

CPU = torch.device("cpu")
CALIBRATION_TOKENS = 32


@torch.no_grad()
def read_packed(reader: Reader, bits: int | None, packs_floats: bool) -> Transformer:
    """bits: to quantise the linear layers to. packs_floats: whether what is not quantised is packed, without loss."""
    model = reader.model
    read_ends(reader, bits, packs_floats)
    is_calibrated = bits in (8, 4)
    if is_calibrated:
        x, ropes, attend = made_up_inputs(model)
    for layer, (prefix, block, device) in enumerate(reader.blocks()):
        linears = linears_of(block) if bits or packs_floats else {}
        reader.fill(prefix, CPU, but={f"{prefix}.{path}.weight" for path in linears})
        make = partial(packed_layer, reader, prefix, bits)
        made: dict[str, PackedLinear] = {}
        if is_calibrated:
            x, made = calibrate(block, make, x, ropes[layer], attend)
        for path in linears:  # calibration misses an expert that none of its tokens visits
            block.set_submodule(path, made.get(path) or make(path))
        block.to(device)
    return model.eval()


def read_ends(reader: Reader, bits: int | None, packs_floats: bool) -> None:
    """The embedding keeps 16 bits at least. The head is the largest matmul, and 4 bits would be too few for it."""
    model, device = reader.model, reader.devices[0]
    take = cache(reader.take)
    head_name = "embed.weight" if model.config.tied else "head.weight"
    if isinstance(model.embed, nn.Embedding) and bits == 16 and model.config.tied:  # one matrix serves both
        tensors = quantize(take("embed.weight"), 16)
        model.set_submodule("head", head := QuantizedLinear(model.head, 16, tensors))
        if packs_floats:
            model.set_submodule("embed", PackedEmbedding(model.embed, tensors, reader.dtype))
        else:
            model.embed.weight = nn.Parameter(head.unpacked().to(device, reader.dtype))
    elif isinstance(model.embed, nn.Embedding) and packs_floats:
        model.set_submodule("embed", PackedEmbedding(model.embed, lossless(take("embed.weight"), reader), reader.dtype))
    elif isinstance(model.embed, nn.Embedding):
        model.embed.weight = nn.Parameter(take("embed.weight")[0].to(device, reader.dtype, copy=True))
    if isinstance(model.head, nn.Linear) and bits:
        model.set_submodule("head", QuantizedLinear(model.head, max(bits, 8), quantize(take(head_name), max(bits, 8))))
    elif isinstance(model.head, nn.Linear) and packs_floats:
        tensors = dict(model.embed.named_buffers()) if model.config.tied else lossless(take(head_name), reader)
        model.set_submodule("head", PackedLinear(model.head, tensors))
    if isinstance(table := getattr(model, "embed_inputs", None), nn.Embedding) and packs_floats:  # Gemma 4's second
        tensors = lossless(take("embed_inputs.weight"), reader)
        model.set_submodule("embed_inputs", PackedEmbedding(table, tensors, reader.dtype))
    if isinstance(linear := getattr(model, "project_inputs", None), nn.Linear):
        packed = PackedLinear(linear, lossless(take("project_inputs.weight"), reader))
        model.set_submodule("project_inputs", packed.to(device))
    reader.fill_ends()
    model.head.to(device)


def lossless(parts: list[Tensor], reader: Reader) -> Tensors:
    """The panels of the very numbers that a trainable model would hold."""
    return pack_floats(parts if reader.dtype == torch.float32 else [part.to(reader.dtype) for part in parts])


def packed_layer(
    reader: Reader, prefix: str, bits: int | None, path: str, inputs: Tensor | None = None
) -> PackedLinear:
    linear, parts = reader.model.get_submodule(f"{prefix}.{path}"), reader.take(f"{prefix}.{path}.weight")
    assert isinstance(linear, nn.Linear)
    if bits is None:
        return PackedLinear(linear, lossless(parts, reader))
    return QuantizedLinear(linear, bits, quantize(parts, bits, inputs))


# ------------------------------------------------------------------------------------------------------ calibration
# A few channels of a layer's input are far larger than the rest, and rounding costs most in those. They are much
# the same channels for any text, so a short run of arbitrary tokens finds them.


def made_up_inputs(model: Transformer) -> tuple[Tensor, list[Rope | None], Attend]:
    """The first block's input (1, T, C), each block's RoPE tables, and their `attend`."""
    positions = torch.arange(min(CALIBRATION_TOKENS, model.config.context_length), device=CPU)[None]
    ids = (positions + 1) * 7919 % model.config.vocab_size  # a prime, to spread them over the vocabulary
    tokens = ids.to(model.device), positions.to(model.device)
    attend: Attend = KVCache().step(positions)
    if isinstance(model, CachedTransformer):
        attend = model.for_blocks(*tokens, attend, torch.float64 if model.device == CPU else None)
    return model.embedded(*tokens).cpu().double(), model.ropes(positions, torch.float64), attend


def calibrate(
    block: nn.Module, make: Callable[[str, Tensor], PackedLinear], x: Tensor, rope: Rope | None, attend: Attend
) -> tuple[Tensor, dict[str, PackedLinear]]:
    """Run x through a block, and make each linear layer as its inputs arrive. Returns the output and the layers."""
    made: dict[str, PackedLinear] = {}

    def run(path: str, inputs: Tensor) -> Tensor:
        inputs = inputs.bfloat16().float()
        made[path] = made.get(path) or make(path, inputs.flatten(0, -2))
        outputs: Tensor = made[path](inputs)
        return outputs.double()

    # PyTorch's last digits differ from CPU to CPU. In float64 and then rounded, they do not reach the model.
    twin = copy.deepcopy(block).double()  # it is small, as its matrices are still empty
    for path, linear in linears_of(twin).items():
        vars(linear)["forward"] = partial(run, path)
    return twin(x, rope, attend), made
