"""Deterministic sampling of training batches."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def get_training_batch(ids: NDArray[Any], step: int, *, batch_size: int, context: int, seed: int) -> Tensor:
    """Return the `[batch_size, context + 1]` token ids of `step`, which is counted from 1.

    The result depends only on the arguments, so a resumed run reads the same batches.
    """
    window_count = (len(ids) - 1) // context
    starts = [
        _shuffle_window_starts(len(ids), context, seed, index // window_count)[index % window_count]
        for index in range((step - 1) * batch_size, step * batch_size)
    ]
    return torch.from_numpy(np.stack([ids[start : start + context + 1] for start in starts]).astype(np.int64))


@functools.lru_cache(maxsize=1)
def _shuffle_window_starts(token_count: int, context: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the start indices of an epoch's windows, in random order and with a common random offset."""
    window_count, remainder = divmod(token_count - 1, context)
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(window_count) * context + rng.integers(remainder + 1)
