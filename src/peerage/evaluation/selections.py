"""Recorded routes as a flat array with one entry for each expert that a token selected."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from peerage.layers import NgramRouter, RouteRecord
from peerage.layers.router import BaseRouter

type Selections = NDArray[np.void]

SELECTION_DTYPE = np.dtype(
    [
        ("position", np.int64),
        ("expert", np.int64),
        ("gate", np.float64),  # The sum over the heads that selected the expert.
        ("activation", np.float64),  # 1 if the layer's experts have no activation.
        ("order", np.int64),  # The length of the n-gram that selected the expert, or 0 for product keys.
    ]
)


def collect_selections(
    record: RouteRecord, router: BaseRouter, experts: Sequence[int] | None = None
) -> Selections:
    """Return the selections of `experts` (default: all) with a nonzero gate, by position and expert."""
    width = record.experts.shape[-1]
    rows, gates = record.experts.numpy(force=True).ravel(), record.gates.float().numpy(force=True).ravel()
    pairs = np.flatnonzero((gates > 0) & (experts is None or np.isin(rows, experts)))
    _, first_indices, inverse = np.unique(
        pairs // width * router.num_rows + rows[pairs], return_index=True, return_inverse=True
    )
    first_pairs = pairs[first_indices]
    selections = np.zeros(len(first_pairs), SELECTION_DTYPE)
    selections["position"], selections["expert"] = first_pairs // width, rows[first_pairs]
    selections["gate"], selections["activation"] = np.bincount(inverse, gates[pairs]), 1
    if record.activations is not None:
        selections["activation"] = record.activations.float().numpy(force=True).ravel()[first_pairs]
    if isinstance(router, NgramRouter):
        selections["order"] = np.take(router.orders, first_pairs % width)
    return selections


def find_top_per_group(
    groups: NDArray[np.int64], keys: Sequence[NDArray[np.float64]], count: int
) -> NDArray[np.intp]:
    """Return the indices of the `count` largest entries of each group, by group and then in descending order.

    Each of `keys` breaks the ties of the previous one, and the earlier entry wins the remaining ties.
    """
    indices = np.lexsort([*(-key for key in reversed(keys)), groups])
    sorted_groups = groups[indices]
    ranks = np.arange(len(indices)) - np.searchsorted(sorted_groups, sorted_groups)
    return indices[ranks < count]
