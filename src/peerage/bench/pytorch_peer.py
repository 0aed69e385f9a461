"""The `pytorch` baseline: the fastest PEER found that uses only built-in PyTorch ops."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peerage.bench.baselines import compute_per_head_keys
from peerage.layers import PEER


def _gather_dot(table: Tensor, rows: Tensor, x: Tensor) -> Tensor:
    return (table[rows] * x[:, None]).sum(dim=2)


class PyTorchPEER(nn.Module):
    """`torch.topk`, a compiled gather-dot, `embedding_bag` and sparse gradients, on `layer`'s weights."""

    def __init__(self, layer: PEER) -> None:
        super().__init__()
        self.heads, self.k, self.sizes = layer.heads, layer.router.k, layer.router.sizes
        self.norm_weight = nn.Parameter(torch.ones_like(layer.router.query.weight[0]))
        self.query = layer.router.query.weight
        self.keys = nn.Parameter(compute_per_head_keys(layer).contiguous())
        self.down, self.up = layer.down.weight, layer.up.weight
        self._compiled_gather_dot = torch.compile(_gather_dot, dynamic=False)

    def forward(self, batch: Tensor) -> Tensor:
        x = F.rms_norm(batch.flatten(0, -2), self.norm_weight.shape, self.norm_weight, eps=1e-12)
        queries = F.linear(x, self.query).view(len(x), self.heads, 2, -1).permute(2, 1, 0, 3)
        first, second = (
            torch.bmm(sub_queries, sub_keys.mT).topk(min(self.k, sub_keys.shape[1]))
            for sub_queries, sub_keys in zip(queries, self.keys.split(self.sizes, dim=1), strict=True)
        )
        scores, selected = (first.values[..., :, None] + second.values[..., None, :]).flatten(2).topk(self.k)
        second_count = second.values.shape[2]
        first_indices = first.indices.gather(2, selected // second_count)
        second_indices = second.indices.gather(2, selected % second_count)
        experts = first_indices * self.sizes[1] + second_indices
        gates = scores.softmax(dim=2) if self.k > 1 else scores.relu()
        rows, gates = (tensor.transpose(0, 1).flatten(1) for tensor in (experts, gates))

        if torch.is_grad_enabled():  # Inductor does not support sparse gradients.
            hidden = torch.bmm(F.embedding(rows, self.down, sparse=True), x[:, :, None])[:, :, 0]
        else:
            hidden = self._compiled_gather_dot(self.down, rows, x)
        weights = gates * F.gelu(hidden)
        if torch.is_grad_enabled() and x.is_cuda and x.dtype == torch.bfloat16:
            # `embedding_bag` has no bf16 backward for `per_sample_weights` on CUDA.
            return torch.bmm(weights[:, None], F.embedding(rows, self.up, sparse=True)).view_as(batch)
        y = F.embedding_bag(rows, self.up, mode="sum", per_sample_weights=weights, sparse=True)
        return y.view_as(batch)
