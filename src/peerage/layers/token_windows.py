"""Each token's window of preceding token IDs, from which the token-routed layers select experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TOKEN = -1


def check_token_ids(token_ids: Tensor | None, x: Tensor) -> Tensor:
    """Return `token_ids`, after checking that its last positions correspond to the tokens of `x`."""
    if not isinstance(token_ids, Tensor):
        raise TypeError(f"this layer routes on tokens, so token_ids must be a tensor, not {token_ids!r:.40}")
    if x.dim() < 2 or token_ids.dim() != x.dim() - 1 or token_ids.shape[:-1] != x.shape[:-2]:
        raise ValueError(
            f"x has shape {list(x.shape)} and token_ids {list(token_ids.shape)}, "
            "expected [..., length, dim] and [..., length]"
        )
    if token_ids.shape[-1] < x.shape[-2]:
        raise ValueError(f"token_ids has {token_ids.shape[-1]} positions, but x has {x.shape[-2]}")
    if token_ids.device != x.device:
        raise ValueError(f"token_ids is on device {token_ids.device}, but x is on {x.device}")
    return token_ids


def gather_token_windows(token_ids: Tensor, size: int, length: int, mask: Tensor | None) -> list[Tensor]:
    """Return `size` tensors `[..., length]`: the last `length` tokens, their predecessors, and so on.

    A window ends at the start of the sequence, at a negative ID, and where `mask` (`[..., length]`) is false.
    From there on, it contains `NO_TOKEN`.
    """
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"token_ids must have dtype torch.int64 or torch.int32, not {token_ids.dtype}")
    token_ids = F.pad(token_ids.long().clamp_min(NO_TOKEN), (size - 1, 0), value=NO_TOKEN)
    start = token_ids.shape[-1] - length
    if mask is not None:
        token_ids = token_ids.where(F.pad(mask, (start, 0), value=True), NO_TOKEN)
    windows = [token_ids[..., start:]]
    for distance in range(1, size):
        previous = token_ids[..., start - distance : start - distance + length]
        windows.append(previous.masked_fill(windows[-1] == NO_TOKEN, NO_TOKEN))
    return windows
