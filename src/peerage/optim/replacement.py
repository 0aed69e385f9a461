"""Detecting that a table was replaced after its optimizer was created."""

import weakref
from collections.abc import Iterable

from torch import Tensor

from peerage.tables import get_table_weights

_detectors: "weakref.WeakSet[ReplacementDetector]" = weakref.WeakSet()


class ReplacementDetector:
    """Tracks the table weights of one optimizer, which has the parameters but not their model.

    It reports a replacement if a tracked weight belongs to no table or lacks a required gradient, while a
    table weight that was created later, and that no `RowAdamW` trains, has a gradient.
    """

    def __init__(self, params: Iterable[Tensor] = ()) -> None:
        self.weights: set[Tensor] = set()
        self._preexisting_ids = set(map(id, get_table_weights()))
        self.track_weights(params)
        _detectors.add(self)

    def track_weights(self, params: Iterable[Tensor]) -> None:
        self.weights |= get_table_weights().intersection(params)

    def check_not_replaced(self) -> None:
        live_weights = get_table_weights()
        if all(
            weight in live_weights and (weight.grad is not None or not weight.requires_grad)
            for weight in self.weights
        ):
            return
        for weight in live_weights.difference(*(detector.weights for detector in _detectors)):
            if id(weight) not in self._preexisting_ids and weight.is_leaf and weight.grad is not None:
                raise RuntimeError(
                    f"a table of shape {list(weight.shape)} was replaced after this optimizer was created, "
                    "so it would not train: create the optimizer after peerage.shard, fully_shard, to_empty, "
                    "load_state_dict(assign=True) and any other call that replaces parameters"
                )
