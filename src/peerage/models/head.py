"""The output projection, and its cross-entropy loss without the logits of the whole batch.

`F.linear_cross_entropy` has the same purpose, but PyTorch 2.11 lacks it, and it cannot use `ops.linear`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from peerage import ops
from peerage.models.initialization import Projection

# The logits per chunk. A CPU's should fit in its cache, and a GPU's should fill the device.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 1 << 20, 1 << 27
# Each chunk adds to the whole weight gradient, which would dominate the time of a smaller one.
_MIN_CHUNK_SIZE = 512


class OutputHead(Projection):
    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the logits, or their summed cross-entropy if `targets` has a token ID for each vector."""
        if targets is None:
            return super().forward(input)
        dtype = ops.get_activation_dtype(input)
        x, weight = ops.cast(ops.flatten_tokens(input), dtype), ops.cast(self.weight, dtype)
        bias = None if self.bias is None else ops.cast(self.bias, dtype)
        # Autocast would compute the softmax into an fp32 tensor.
        with torch.autocast(input.device.type, enabled=False):
            return _LinearCrossEntropy.apply(x, weight, bias, targets.reshape(-1, 1), torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that logits are neither stored nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, needs_grad: bool
    ) -> Tensor:
        chunk_elements = _CPU_CHUNK_ELEMENTS if x.is_cpu else _GPU_CHUNK_ELEMENTS
        chunk_size = max(chunk_elements // len(weight), _MIN_CHUNK_SIZE)
        dtype = ops.get_accumulation_dtype(x.dtype)
        loss, x_grads = x.new_zeros((), dtype=dtype), []
        weight_grad = torch.zeros_like(weight, dtype=dtype) if needs_grad else None
        bias_grad = torch.zeros_like(bias, dtype=dtype) if needs_grad and bias is not None else None
        for x_chunk, target_chunk in zip(x.split(chunk_size), targets.long().split(chunk_size), strict=True):
            chunk_loss, logit_grads = _compute_cross_entropy(ops.linear(x_chunk, weight, bias), target_chunk)
            loss += chunk_loss
            if weight_grad is not None:
                x_grads.append(ops.linear(logit_grads, weight.T))
                weight_grad += ops.linear(logit_grads.T, x_chunk.T)
            if bias_grad is not None:
                bias_grad += logit_grads.sum(dim=0, dtype=dtype)
        if needs_grad:
            ctx.save_for_backward(torch.cat(x_grads), weight_grad, bias_grad)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad, bias_grad = ctx.saved_tensors
        # A 0-d factor would be rounded to a 16-bit `x_grad`'s dtype, which biases every element alike.
        x_grad = x_grad * loss_grad[None]
        bias_grad = None if bias_grad is None else bias_grad * loss_grad
        return x_grad, weight_grad * loss_grad, bias_grad, None, None


def _compute_cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the summed loss, and its gradient in the dtype of `logits`. `targets` is `[tokens, 1]`."""
    dtype = ops.get_accumulation_dtype(logits.dtype)
    probabilities = logits.softmax(dim=1)
    # The target's probability can underflow, but the largest one cannot.
    log_normalizers = logits.amax(dim=1).to(dtype) - probabilities.amax(dim=1).to(dtype).log()
    loss = (log_normalizers - logits.gather(1, targets)[:, 0]).sum()
    # The target's gradient is `p - 1`, which cancels near 1. Minus the sum of the others does not.
    other_probability = probabilities.scatter_(1, targets, 0).sum(dim=1, keepdim=True)
    return loss, probabilities.scatter_(1, targets, -other_probability)
