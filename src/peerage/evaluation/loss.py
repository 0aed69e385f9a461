"""Next-token loss, perplexity and routing statistics on tokenized text."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from peerage.layers import RoutingStats, routing_stats
from peerage.models.text_generation import TextGenerator
from peerage.utils.collectives import get_world
from peerage.utils.devices import create_autocast_context
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    loss: float  # In nats per token.
    token_count: int
    routing: dict[str, RoutingStats]

    @property
    def perplexity(self) -> float:
        return compute_perplexity(self.loss)

    def compute_bits_per_byte(self, text_bytes: int) -> float:
        return self.loss * self.token_count / math.log(2) / text_bytes

    def summarize_routing(self) -> dict[str, float]:
        """Return the mean `usage` and `unevenness` over the routed layers, or `{}` if there are none."""
        layer_stats = self.routing.values()
        names = ("usage", "unevenness") if layer_stats else ()
        return {name: sum(getattr(stats, name) for stats in layer_stats) / len(layer_stats) for name in names}


def compute_perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A larger exponent could overflow float64.


def compute_next_token_loss(logits: Tensor, sequences: Tensor) -> Tensor:
    """Return the summed cross-entropy of `logits`, the model's output for `sequences[:, :-1]`."""
    return F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten(), reduction="sum")


@torch.no_grad()
def evaluate(
    model: TextGenerator,
    ids: NDArray[Any],
    batch_context: Callable[[int], AbstractContextManager[Any]] = nullcontext,
) -> EvaluationResult:
    """Predict each token of `ids` after the first exactly once, in windows of the model's context length.

    Each forward pass runs inside the context manager `batch_context(sequence_count)`.
    """
    device, was_training, world = model.device, model.training, get_world()
    total_loss = torch.zeros((), dtype=torch.float64)
    progress = ProgressLog(logger, "Evaluating", "tokens", len(ids) - 1)
    with routing_stats(model.eval()) as routing, create_autocast_context(device, model.config.precision):
        batches = progress.track(iterate_windows(model, ids), lambda batch: batch[:, 1:].numel())
        for sequences in map(world.get_local_batch, batches):
            with batch_context(len(sequences)):
                total_loss += compute_next_token_loss(model(sequences[:, :-1]), sequences).cpu()
    model.train(was_training)
    for stats in routing.values():
        stats.load = world.all_reduce_(stats.load.to(device))
    return EvaluationResult(float(world.all_reduce_(total_loss)) / (len(ids) - 1), len(ids) - 1, routing)


def sample_evenly(ids: NDArray[Any], span_count: int = 32, span_length: int = 1024) -> NDArray[Any]:
    """Concatenate evenly spaced spans of `ids`, for a fast estimate that no single document dominates."""
    if len(ids) <= span_count * span_length:
        return ids
    # Slicing reads only these spans of token shards.
    segment_length, remainder = divmod(len(ids), span_count)
    starts = (index * segment_length + min(index, remainder) for index in range(span_count))
    return np.concatenate([ids[start : start + span_length] for start in starts])


def iterate_windows(model: TextGenerator, ids: NDArray[Any]) -> Iterator[Tensor]:
    """Yield batches of consecutive windows. A window's last target token is the next one's first input."""
    config = model.config
    chunk_size = config.micro_batch_tokens
    for start in range(0, len(ids) - 1, chunk_size):
        chunk = torch.from_numpy(ids[start : start + chunk_size + 1].astype(np.int64)).to(model.device)
        full_window_count, remainder = divmod(len(chunk) - 1, config.context)
        if full_window_count:
            yield chunk.unfold(0, config.context + 1, config.context)
        if remainder:
            yield chunk[None, -remainder - 1 :]
