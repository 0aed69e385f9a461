"""Selection of the table rows that a finetuning step updates (Lin et al., 2025)."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peerage.layers import Route
from peerage.layers.base import RoutedLayer
from peerage.tables import Table


class TfidfRowSelector:
    """Ranks table rows by TF-IDF.

    The term frequency is a row's selection count in the batch. The document frequency is the number of
    background sequences that select the row.
    """

    def __init__(self, model: nn.Module) -> None:
        # Layers that share their tables also share their counts.
        self._layers: dict[tuple[Table, ...], list[RoutedLayer]] = {}
        for layer in model.modules():
            if isinstance(layer, RoutedLayer) and (
                tables := tuple(child for child in layer.children() if isinstance(child, Table))
            ):
                self._layers.setdefault(tables, []).append(layer)

        self._background_sequence_count = 0
        self._document_frequencies = {
            tables: tables[0].weight.new_zeros(tables[0].num_rows, dtype=torch.float32)
            for tables in self._layers
        }

    @contextmanager
    def count_background(self, sequence_count: int) -> Iterator[None]:
        """Update the document frequencies from a forward pass on `sequence_count` background sequences."""
        with self._record_routes() as recorded_rows:
            yield
        self._background_sequence_count += sequence_count
        for tables, layer_rows in recorded_rows.items():
            for sequence_rows in torch.cat([rows.view(sequence_count, -1) for rows in layer_rows], dim=1):
                # Indexed `+=` increments a repeated index only once.
                self._document_frequencies[tables][sequence_rows[sequence_rows >= 0]] += 1

    @contextmanager
    def restrict_gradients(self, row_count: int, sequence_count: int) -> Iterator[None]:
        """Zero each table's gradient, except in the `row_count` rows with the highest TF-IDF.

        The `with` block must run the forward and backward passes on `sequence_count` sequences.
        """
        with self._record_routes() as recorded_rows:
            yield
        for tables, layer_rows in recorded_rows.items():
            all_rows = torch.cat([rows.flatten() for rows in layer_rows])
            candidates, term_frequencies = all_rows.unique(return_counts=True)
            # Every token attends to its sequence's first token, so updating that one's rows affects all text.
            first_token_rows = torch.cat(
                [rows.view(sequence_count, -1)[:, : rows.shape[-1]].flatten() for rows in layer_rows]
            )
            is_eligible = (candidates >= 0) & ~torch.isin(candidates, first_token_rows)
            candidates, term_frequencies = candidates[is_eligible], term_frequencies[is_eligible]
            document_frequencies = self._document_frequencies[tables]
            idf = ((self._background_sequence_count + 1) / (document_frequencies[candidates] + 1)).log()
            ranking = (term_frequencies * idf).argsort(descending=True, stable=True)
            is_frozen = torch.ones_like(document_frequencies, dtype=torch.bool)
            is_frozen.index_fill_(0, candidates[ranking[:row_count]], False)
            for weight in (table.weight for table in tables):
                if weight.grad is not None:
                    weight.grad = weight.grad.masked_fill(is_frozen[:, None], 0)

    @contextmanager
    def _record_routes(self) -> Iterator[dict[tuple[Table, ...], list[Tensor]]]:
        """Yield a dict that collects the row indices of each router call, by tables and on their device."""
        recorded_rows: dict[tuple[Table, ...], list[Tensor]] = {tables: [] for tables in self._layers}
        with ExitStack() as hooks:
            for tables, layers in self._layers.items():
                for layer in layers:
                    hook = functools.partial(_append_rows, recorded_rows[tables], tables[0].weight.device)
                    hooks.enter_context(layer.router.register_forward_hook(hook))
            yield recorded_rows


def _append_rows(
    layer_rows: list[Tensor], device: torch.device, router: nn.Module, inputs: Any, route: Route
) -> None:
    layer_rows.append(route.experts.to(device))
