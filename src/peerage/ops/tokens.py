"""Reshaping between `[..., width]` and `[tokens, width]`."""

import math

import torch
from torch import Tensor

from peerage.utils.torch_compat import reshape_without_view


def flatten_tokens(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def unflatten_tokens(output: Tensor, batch_shape: torch.Size) -> Tensor:
    """Reshape a newly allocated `[tokens, width]` tensor to `[*batch_shape, width]`, as `torch.matmul` does.

    Autograd does not track the result as a view, because FSDP2 loses its backward hook on a view that is
    later modified in place.
    """
    return output if len(batch_shape) == 1 else reshape_without_view(output, (*batch_shape, output.shape[1]))
