"""Table initialization in separately seeded blocks of rows, which supports threads and column shards."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from peerage.ops.hugepages import prefer_huge_pages

_BLOCK_ELEMENTS = 1 << 20


def draw_seed() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def fill_normal(columns: Tensor, std: float, seed: int, width: int, first_column: int = 0) -> None:
    """Fill `columns`, a shard that starts at `first_column`, with normally distributed values.

    The full table has `width` columns, and `seed` determines its values.
    """
    prefer_huge_pages(columns)
    if std == 0:
        columns.detach().zero_()
        return
    blocks = columns.detach().split(max(_BLOCK_ELEMENTS // width, 1))

    def fill_block(index: int) -> None:
        block, generator = blocks[index], torch.Generator(columns.device).manual_seed(seed + index)
        with torch.inference_mode(columns.is_inference()):
            full_block = block if block.shape[1] == width else block.new_empty(len(block), width)
            full_block.normal_(std=std, generator=generator)
            block.copy_(full_block[:, first_column : first_column + block.shape[1]])

    if columns.is_cpu and len(blocks) > 1:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill_block, range(len(blocks))))
    else:
        for index in range(len(blocks)):
            fill_block(index)
