"""Faster linear layers on a CPU, kept beside the model so that the model itself is never touched.

A matmul first rearranges its weights into tiles that suit the CPU's registers. With a few dozen rows that takes about as
long as the multiplying. oneDNN can do it once, ahead of time ("packing"), for the price of a second copy of the weights.
Its operators are private and drop gradients, so we probe them, and put them only into a twin of the model.
"""

import copy
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .memory import free_memory

if TYPE_CHECKING or __package__ == "engine":
    from model import Attend, Transformer
else:
    from ..model import Attend, Transformer


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64)  # tuned for 64 rows
        self.bias = None if linear.bias is None else linear.bias.detach().clone()
        self.fingerprint = fingerprint(linear)

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 0:
            return x.new_empty(0, len(self.packed))
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return y


PACKS: WeakKeyDictionary[nn.Linear, PackedLinear] = WeakKeyDictionary()  # from call to call, while the layer lives


def fingerprint(linear: nn.Linear) -> Tensor:
    """The layer's answer to one fixed input. Tensor._version is no use: it misses .data updates and fused optimisers."""
    probe = torch.arange(1, linear.weight.shape[1] + 1).sin().to(linear.weight.dtype)
    answer = linear.weight.detach() @ probe
    return answer if linear.bias is None else torch.cat([answer, linear.bias.detach()])


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Whether this build of PyTorch on this CPU has the operators, and they give the right answer."""
    linear = nn.Linear(32, 32, bias=False, device="meta")
    linear.weight = nn.Parameter(torch.eye(32, dtype=dtype).roll(1, 0))
    x = torch.arange(64, dtype=dtype).view(2, 32)
    try:
        return torch.equal(PackedLinear(linear)(x), x.roll(1, 1))
    except (AttributeError, RuntimeError, TypeError):
        return False


def packed(linear: nn.Linear) -> nn.Module:
    weight = linear.weight
    if type(weight) is not nn.Parameter or not weight.is_cpu or not can_pack(weight.dtype):
        return linear
    known = PACKS.get(linear)
    if known is None or known.packed.dtype != weight.dtype or not torch.equal(known.fingerprint, fingerprint(linear)):
        known = PACKS[linear] = PackedLinear(linear)
    return known


def is_customised(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def make_twin(module: nn.Module) -> nn.Module:
    """A shallow copy with packed linears. Whatever a user has hooked or patched is used as it is."""
    if is_customised(module):
        return module
    if type(module) is nn.Linear:
        return packed(module)
    twin = copy.copy(module)
    twin._modules = {name: child and make_twin(child) for name, child in module._modules.items()}
    return twin


class FastModel:
    """Runs a model, with the weights that it had when this was made, on lists of ints."""

    def __init__(self, model: Transformer) -> None:
        self.model, self.modules = model, list(model.modules())
        unpacked = sum(m.weight.nbytes for m in self.modules if type(m) is nn.Linear and m not in PACKS)
        self.has_room = unpacked < free_memory(torch.device("cpu")) // 2
        self.customised: list[bool] = []
        self.twin: nn.Module = model

    def __call__(self, ids: list[int], positions: list[int], attend: Attend, keep: list[int]) -> Tensor:
        customised = [is_customised(module) for module in self.modules]
        if self.has_room and customised != self.customised:  # at first, and if a hook comes or goes in mid-run
            self.twin, self.customised = make_twin(self.model), customised

        def tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=self.model.device)

        logits: Tensor = self.twin(tensor(ids), positions=tensor(positions), attend=attend, keep=tensor(keep))
        return logits
