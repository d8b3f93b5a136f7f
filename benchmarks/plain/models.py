"""GETS and CaGCN as their formulas read, with the weights of a calkit module, to compare outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter
from torch.nn.functional import dropout, softplus

from benchmarks.plain.libraries import CsrProduct, Library, torch_csr

if TYPE_CHECKING:
    from benchmarks.inputs import Job


Features = Tensor | tuple[Tensor, Tensor]
"""Dense, or as a CSR matrix and its transpose."""


def sparse_features(job: Job) -> Features:
    return torch_csr(job.graph.features), torch_csr(job.graph.features.T)


class Affine(Module):
    def __init__(self, embedding: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = (
            Parameter(part.detach().clone()) for part in (embedding[:-1], embedding[-1])
        )

    def forward(self, features: Features) -> Tensor:
        if isinstance(features, Tensor):
            return torch.addmm(self.bias, features, self.weight)
        return CsrProduct.apply(*features, self.weight) + self.bias


class Expert(Module):
    """Number `index` of a stack of two-layer GCNs, on [logits, features, degree] or some of them."""

    def __init__(
        self, library: Library, job: Job, stack: Any, index: int, features: Features | None = None
    ) -> None:
        super().__init__()
        self.library, self.rate = library, stack.dropout
        self.inputs, self.maps, weights = [], ModuleList(), []
        for reader in (reader for reader in stack.first.readers if index in reader.blocks):
            place, table = reader.blocks.index(index), getattr(reader.values, "table", None)
            if reader.source.embed:
                self.inputs.append(features)
                self.maps.append(Affine(reader.embedding[place]))
                weights.append(reader.weight[place])
                continue
            self.inputs.append(job.logits if table is None else job.graph.in_degree + job.graph.out_degree)
            self.maps.append(
                torch.nn.Identity() if table is None else torch.nn.Embedding.from_pretrained(table)
            )
            weights.append(reader.weight.chunk(len(reader.blocks), dim=1)[place])
        self.first = library.layer(torch.cat(weights), stack.bias.chunk(stack.count)[index])
        self.second = library.layer(stack.later[0].weight[index], stack.later[0].bias[index])

    def forward(self) -> Tensor:
        x = torch.cat([layer(values) for layer, values in zip(self.maps, self.inputs, strict=True)], dim=1)
        hidden = dropout(self.library.convolve(self.first, x).relu(), self.rate, self.training)
        return self.library.convolve(self.second, hidden)


class CaGCN(Module):
    def __init__(self, library: Library, job: Job, module: Any) -> None:
        super().__init__()
        self.logits, self.network = job.logits, Expert(library, job, module.network, 0)

    def forward(self) -> tuple[Tensor, float]:
        return self.logits * softplus(self.network()), 0.0


class GETS(Module):
    def __init__(self, library: Library, job: Job, module: Any, sparse: bool = False) -> None:
        super().__init__()
        self.features = sparse_features(job) if sparse else job.dense_features
        stack, gate = module.mixture.experts[0], module.mixture.gate
        features, logits = gate.layer.readers
        self.job, self.k, self.balance = job, gate.k, gate.balance
        self.experts = ModuleList(
            Expert(library, job, stack, index, self.features) for index in range(stack.count)
        )
        self.project = Affine(features.embedding[0])
        self.gate = Parameter(torch.cat([features.weight[0], logits.weight]).detach())

    def forward(self) -> tuple[Tensor, Tensor | float]:
        inputs = torch.cat([self.project(self.features), self.job.logits], dim=1)
        clean, spread = (inputs @ self.gate).chunk(2, dim=1)
        deviation = softplus(spread) + 0.01 if self.training else 0.0
        noisy = clean + deviation * torch.randn_like(clean) if self.training else clean
        top, chosen = noisy.topk(min(self.k + 1, noisy.shape[1]))
        gates = torch.zeros_like(clean).scatter(1, chosen[:, : self.k], top[:, : self.k].softmax(1))
        mixed = sum(gates[:, m, None] * expert() for m, expert in enumerate(self.experts))
        logits = self.job.logits * softplus(mixed)
        if not self.training:
            return logits, 0.0
        rival = torch.where(noisy > top[:, -1:], top[:, -1:], top[:, self.k - 1, None])
        usage = (gates.sum(0), torch.special.ndtr((clean - rival) / deviation).sum(0))
        return logits, self.balance * sum(each.var() / (each.mean() ** 2 + 1e-10) for each in usage)
