"""The MoE baseline of `peerage compare`."""

import torch
import torch.nn.functional as F
from cuda_graph_emulation import EmulatedGraph, HostReadDetector, use_grouped_kernel
from torch.testing import assert_close

from peerage.models.backbone import create_backbone
from peerage.models.moe import MoE, pop_balance_loss


def test_moe_output_and_balance_loss_match_a_dense_top_2_reference():
    layer, x, mask = (
        MoE(6, 8, create_backbone("haiku", 2), num_experts=5),
        torch.randn(2, 7, 6),
        torch.rand(2, 7) < 0.8,
    )
    probabilities = layer.router(x).softmax(dim=2)
    is_selected = probabilities >= probabilities.topk(2).values[..., 1:]
    gates = F.normalize(probabilities * is_selected, p=1, dim=2)
    hidden = F.gelu(torch.einsum("btd,ehd->bteh", x, layer.down), approximate="tanh")
    expected = torch.einsum("bte,bteh,edh->btd", gates, hidden, layer.up)
    assert_close(layer(x, mask=mask), expected * mask[..., None])
    expected_loss = 5 * is_selected[mask].float().mean(dim=0) / 2 @ probabilities[mask].mean(dim=0)
    assert_close(pop_balance_loss(layer), expected_loss)
    assert pop_balance_loss(layer) == 0


def test_grouped_kernel_matches_the_loop_over_experts(monkeypatch):
    layer, x = MoE(8, 16, create_backbone("haiku", 2), num_experts=20), torch.randn(2, 3, 8)
    x[0, 0], mask = torch.nan, torch.arange(6).view(2, 3) > 0

    def compute_results():
        with torch.autocast("cpu"):
            y = layer(x.requires_grad_(), mask=mask)
        return y, *torch.autograd.grad(y.square().sum() + pop_balance_loss(layer), [x, *layer.parameters()])

    expected = compute_results()
    use_grouped_kernel(monkeypatch)
    with HostReadDetector(), EmulatedGraph() as graph:
        actual = compute_results()
    assert sum("grouped_mm" in str(op) for op, *_ in graph.calls) == 6
    assert_close(actual, expected)
