import pytest
import torch
import torch.nn.functional as F

from peerage.layers.key_normalization import normalize_keys


def normalize_with_pytorch(keys, sizes):
    return torch.cat(
        [F.normalize(part - part.mean(1, keepdim=True), dim=2) for part in keys.split(sizes, 1)], 1
    )


@pytest.mark.parametrize("sizes", [[4, 4], [3, 5], [1, 4]], ids=str)
def test_values_and_two_derivatives_match_autograd(sizes):
    keys, weights = torch.randn(2, 2, sum(sizes), 3, dtype=torch.float64)

    def compute_results(normalize):
        leaf = keys.clone().requires_grad_()
        unit_keys = normalize(leaf, sizes)
        loss = (unit_keys * weights).sin().sum()
        (grad,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        (differentiable_grad,) = torch.autograd.grad(loss, leaf, create_graph=True)
        (second_grad,) = torch.autograd.grad(differentiable_grad.square().sum(), leaf)
        # A set of one sub-key is centered to 0, where the norm has no second derivative.
        return unit_keys, grad, second_grad[:, sizes[0] == 1 :]

    torch.testing.assert_close(compute_results(normalize_keys), compute_results(normalize_with_pytorch))
