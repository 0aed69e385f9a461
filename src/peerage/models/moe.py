"""A conventional mixture of experts, as a baseline."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peerage.layers.linear import Linear
from peerage.layers.settings import ModuleWithSettings, Settings
from peerage.models.backbone import Backbone
from peerage.models.grouped_linear import apply_grouped_linear
from peerage.models.initialization import init_truncated_normal_
from peerage.utils.arguments import check_counts
from peerage.utils.collectives import all_reduce_with_grad


class MoE(ModuleWithSettings):
    """Routes each token to `top_k` of `num_experts` MLPs, each of width `intermediate_size // top_k`.

    The PEER paper's baseline uses expert-choice routing, which depends on future tokens, so this layer uses
    token-choice routing. A forward pass in training mode stores the load-balancing loss (Fedus et al., 2021)
    in `balance_loss`, which the training loop adds to its loss. It is 1 for a perfectly balanced load.
    """

    def __init__(
        self,
        dim: int,
        intermediate_size: int,
        backbone: Backbone,
        *,
        num_experts: int = 32,
        top_k: int = 2,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        check_counts(num_experts=num_experts, top_k=top_k)
        if top_k > min(num_experts, intermediate_size):
            raise ValueError(f"{top_k=} exceeds {num_experts=} or {intermediate_size=}")
        self.top_k, self.backbone = top_k, backbone
        self.balance_loss: Tensor | None = None
        self.router = Linear(dim, num_experts, bias=False, **factory_kwargs)
        self.down = nn.Parameter(torch.empty(num_experts, intermediate_size // top_k, dim, **factory_kwargs))
        self.up = nn.Parameter(torch.empty(num_experts, dim, intermediate_size // top_k, **factory_kwargs))
        self.reset_parameters()

    def get_settings(self) -> Settings:
        return {"top_k": self.top_k}

    def reset_parameters(self) -> None:
        self.router.reset_parameters()
        for weight, gain in (self.down, self.backbone.input_gain), (self.up, self.backbone.output_gain):
            init_truncated_normal_(weight, gain / weight.shape[2] ** 0.5)

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        # Dropping the padding would make the shapes data-dependent. Once zeroed, its output is 0.
        tokens = (x if mask is None else x.where(mask[..., None], 0)).flatten(0, -2)
        probabilities = self.router(tokens).float().softmax(dim=1)
        gates, experts = probabilities.topk(self.top_k)
        if self.training and torch.is_grad_enabled():
            self.balance_loss = _compute_balance_loss(probabilities, experts, mask)

        sorted_experts, order = experts.flatten().sort(stable=True)
        expert_indices = torch.arange(len(self.down), device=x.device)
        group_ends = torch.searchsorted(sorted_experts, expert_indices, right=True, out_int32=True)
        hidden = apply_grouped_linear(tokens.index_select(0, order // self.top_k), self.down, group_ends)
        outputs = apply_grouped_linear(self.backbone.activation(hidden), self.up, group_ends)
        token_outputs = outputs.index_select(0, order.argsort()).unflatten(0, gates.shape)
        return (token_outputs * F.normalize(gates, p=1, dim=1)[..., None]).sum(dim=1).to(x.dtype).view_as(x)


def _compute_balance_loss(probabilities: Tensor, experts: Tensor, mask: Tensor | None) -> Tensor:
    is_selected = torch.zeros_like(probabilities).scatter_(1, experts, 1)
    statistics = torch.stack([is_selected, probabilities])
    if mask is not None:
        statistics = statistics * mask.reshape(-1, 1)
    token_fractions, mean_probabilities = F.normalize(all_reduce_with_grad(statistics.sum(dim=1)), p=1)
    return len(token_fractions) * (token_fractions.detach() * mean_probabilities).sum()


def pop_balance_loss(model: nn.Module) -> Tensor | float:
    """Return the sum of the load-balancing losses of the last forward pass, and clear them."""
    total: Tensor | float = 0.0
    for module in model.modules():
        if isinstance(module, MoE) and module.balance_loss is not None:
            total, module.balance_loss = total + module.balance_loss, None
    return total
