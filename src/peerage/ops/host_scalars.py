"""The tensor arguments of `row_update`, for the backends that read them on the host."""

from torch import Tensor


def read_lr_and_seed(
    lr: float, seed: int, lr_scale: Tensor | None, seed_offset: Tensor | None
) -> tuple[float, int]:
    return (
        lr if lr_scale is None else lr * float(lr_scale),
        seed if seed_offset is None else seed + int(seed_offset),
    )
