"""Build a layer of one-neuron SwiGLU experts from Router and Table, train it, and measure its routing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import peerage


class SwiGLUExperts(nn.Module):
    def __init__(self, dim: int, num_experts: int) -> None:
        super().__init__()
        self.router = peerage.Router(dim, heads=4, num_experts=num_experts, num_experts_per_head=8)
        # Each table has one row per expert.
        self.gate = peerage.Table(num_experts, dim)
        self.down = peerage.Table(num_experts, dim)
        self.up = peerage.Table(num_experts, dim, std=0.02)  # Keeps the initial output small.

    def forward(self, x: Tensor) -> Tensor:
        experts, _, gates = self.router(x)  # Each is [..., 4 * 8].
        hidden = F.silu(self.gate.dot(experts, x)) * self.down.dot(experts, x)  # [..., 4 * 8]
        return self.up.sum(experts, gates * hidden)  # [..., dim]


torch.manual_seed(0)
layer = SwiGLUExperts(dim=32, num_experts=4096)
optimizer = peerage.RowAdamW(layer.parameters(), lr=1e-2)  # It detects the tables of any module.

# The task is to memorize random input-output pairs.
inputs, targets = torch.randn(256, 32), torch.randn(256, 32)
losses = []
for _ in range(40):
    loss = F.mse_loss(layer(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

with torch.no_grad(), peerage.routing_stats(layer) as stats:
    layer(inputs)
layer_stats = stats[""]  # The keys are module names, and the name of the root module is "".

print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
print(f"expert usage: {layer_stats.usage:.0%}, unevenness: {layer_stats.unevenness:.2f}")
