"""Activation checkpointing over chunks of the sequence, which saves memory by recomputation."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from peerage.layers.inputs import to_boolean_mask
from peerage.layers.lora import PEERLora
from peerage.layers.peer import PEER
from peerage.utils.arguments import check_counts
from peerage.utils.torch_compat import is_exporting


class ChunkedPEER(nn.Module):
    """Runs `peer` on chunks of the sequence, and recomputes them in the backward pass to save memory.

    The output equals that of `peer`, except that `query_norm="batch"` computes its statistics per chunk.
    `forward` takes the arguments of `PEER.forward`.

    ```python
    y = ChunkedPEER(PEER(512), seq_chunk_size=128)(x)      # [..., sequence, 512]
    ```

    Args:
        peer: The `PEER` or `PEERLora` layer to wrap.
        seq_chunk_size: The number of sequence positions per chunk.

    Shape:
        x: `[..., sequence, dim]`.
        output: `[..., sequence, dim]`.
    """

    def __init__(self, peer: PEER | PEERLora, seq_chunk_size: int = 128) -> None:
        super().__init__()
        if not isinstance(peer, PEER | PEERLora):
            raise TypeError(f"peer must be a peerage PEER or PEERLora, not {type(peer)}")
        check_counts(seq_chunk_size=seq_chunk_size)
        self.peer, self.seq_chunk_size = peer, seq_chunk_size

    def reset_parameters(self) -> None:
        self.peer.reset_parameters()

    def forward(
        self, x: Tensor, train_mem_mask: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        # Every chunk count would need a separate compiled graph, so a graph runs the sequence as one chunk,
        # unless chunking changes the result.
        uses_batch_statistics = self.training and self.peer.router.query_norm is not None
        if x.dim() < 2 or (torch.compiler.is_compiling() and not uses_batch_statistics):
            return self._run_chunk(x, train_mem_mask, mask)
        chunks = x.split(self.seq_chunk_size, dim=-2)
        mask = to_boolean_mask("mask", mask, x.shape[:-1], x.device)
        chunk_masks = [None] * len(chunks) if mask is None else mask.split(self.seq_chunk_size, dim=-1)
        outputs = [
            self._run_chunk(chunk, train_mem_mask, chunk_mask)
            for chunk, chunk_mask in zip(chunks, chunk_masks, strict=True)
        ]
        return torch.cat(outputs, dim=-2)

    def _run_chunk(self, x: Tensor, train_mem_mask: Tensor | None, mask: Tensor | None) -> Tensor:
        if not torch.is_grad_enabled() or is_exporting():
            return self.peer(x, train_mem_mask, mask=mask)
        # Under `dynamic=True`, Dynamo fails on a float that it first traced inside another checkpoint.
        _ = self.peer.router.score_scale * self.peer.dropout.p
        return checkpoint(self.peer, x, train_mem_mask, mask=mask, use_reentrant=False)
