"""Token features, from which a product-key router can compute its queries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peerage.layers.base import Device
from peerage.layers.token_windows import NO_TOKEN, gather_token_windows


class TokenFeatures(nn.Module):
    """The sum of an embedding for each of the last `order` tokens, with an initial variance of 1.

    An ID selects row `id % vocab_size` of its position, and one more row stands for a missing token.
    """

    def __init__(
        self, dim: int, vocab_size: int, order: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.vocab_size, self.order = vocab_size, order
        self.weight = nn.Parameter(torch.empty(order * (vocab_size + 1), dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # There, `normal_` would import PyTorch's compiler.
            nn.init.normal_(self.weight, std=self.order**-0.5)

    def forward(self, token_ids: Tensor, length: int, mask: Tensor | None) -> Tensor:
        """Return the features of the last `length` tokens, `[..., length, dim]`."""
        windows = torch.stack(gather_token_windows(token_ids, self.order, length, mask))
        rows = (windows % self.vocab_size).masked_fill(windows == NO_TOKEN, self.vocab_size).movedim(0, -1)
        offsets = torch.arange(0, len(self.weight), self.vocab_size + 1, device=rows.device)
        return F.embedding(rows + offsets, self.weight).sum(dim=-2)

    def extra_repr(self) -> str:
        return f"vocab_size={self.vocab_size}, order={self.order}"
