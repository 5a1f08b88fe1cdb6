"""A mixture of experts: many small MLPs. A router sends each token to a few, so it pays for a part of the weights."""

import torch
from torch import Tensor, nn

from nanobatch.model import MLP, Config


class Experts(nn.ModuleList):
    def __init__(self, expert: Config, count: int, k: int, normalize: bool) -> None:
        """A token visits k of them. normalize: the shares of those add up to 1."""
        super().__init__(MLP(expert) for _ in range(count))
        self.k, self.normalize = k, normalize

    def forward(self, x: Tensor, scores: Tensor, scales: Tensor | None = None) -> Tensor:
        """x (..., C) through its best experts by the router's scores (..., E). scales (E,) multiply their answers."""
        tokens = x.flatten(0, -2)  # (N, C)
        shares, chosen = scores.flatten(0, -2).float().softmax(-1).topk(self.k)  # each (N, k)
        if self.normalize:
            shares = shares / shares.sum(-1, keepdim=True)
        if scales is not None:
            shares = shares * scales[chosen]
        # Sort the N k visits by expert, so that each expert runs once, on all of its tokens.
        order = chosen.flatten().argsort(stable=True)
        queues = tokens[order // self.k].split(chosen.flatten().bincount(minlength=len(self)).tolist())
        answers = torch.cat([expert(queue) for expert, queue in zip(self, queues, strict=True) if len(queue)])
        answers = answers[order.argsort()].unflatten(0, (-1, self.k))  # back in the tokens' order: (N, k, C)
        y: Tensor = (answers * shares[..., None].to(x.dtype)).sum(1)
        return y.view_as(x)


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, experts: Experts) -> None:
        super().__init__()
        self.router = nn.Linear(width, len(experts), bias=False)
        self.experts = experts

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.experts(x, self.router(x))
        return y
