"""Each layer's expert load on a text, and the contexts that activate its top experts most strongly."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from peerage.evaluation.logit_lens import LogitLens, gather_output_vectors, get_routed_layers
from peerage.evaluation.loss import EvaluationResult, evaluate
from peerage.evaluation.selections import SELECTION_DTYPE, Selections, collect_selections, find_top_per_group
from peerage.evaluation.token_text import Excerpt, decode_excerpt
from peerage.layers import NgramRouter, record_routes
from peerage.models.text_generation import TextGenerator

_CONTEXTS_PER_EXPERT = 5
_TOKENS_PER_HASH_BATCH = 1 << 18


class ExpertContext(NamedTuple):
    gate: float
    activation: float
    excerpt: Excerpt  # Its span is the token or the n-gram that selected the expert.


class ExpertSummary(NamedTuple):
    expert: int
    load_fraction: float
    promoted_tokens: list[str]
    contexts: list[ExpertContext]


class Inspection(NamedTuple):
    evaluation: EvaluationResult
    experts: dict[str, list[ExpertSummary]]  # By layer name.


def select_top_experts(model: TextGenerator, ids: NDArray[Any], count: int) -> dict[str, list[int]]:
    """Return each layer's `count` experts with the highest load on `ids`.

    An n-gram layer gives those of each order in turn, because its unigrams would always have the highest.
    """
    routers = {name: layer.router for name, layer in get_routed_layers(model).items()}
    needs_model = not all(isinstance(router, NgramRouter) for router in routers.values())
    routing = evaluate(model, ids).routing if needs_model else {}
    top_experts = {}
    for name, router in routers.items():
        if isinstance(router, NgramRouter):
            loads = _count_ngram_selections(router, ids[:-1], model.tokenizer.eos_token_id)
        else:
            loads = routing[name].load[None]
        top_loads, experts = loads.topk(min(count, router.num_rows))
        top_experts[name] = list(dict.fromkeys(experts.T[top_loads.T > 0].tolist()))[:count]
    return top_experts


def _count_ngram_selections(router: NgramRouter, ids: NDArray[Any], eos_token_id: int) -> Tensor:
    """Return how often each head selects each expert, `[heads, num_experts]`, without running the model."""
    counts = torch.zeros(router.heads, router.num_rows, dtype=torch.int32)
    for start in range(0, len(ids), _TOKENS_PER_HASH_BATCH):
        tokens = torch.from_numpy(ids[start : start + _TOKENS_PER_HASH_BATCH].astype(np.int64))
        experts = router(tokens, tokens != eos_token_id).experts.T
        counts.scatter_add_(1, experts.clamp_min(0), (experts >= 0).int())
    return counts


def inspect_experts(
    model: TextGenerator, ids: NDArray[Any], experts: Mapping[str, Sequence[int]]
) -> Inspection:
    """Evaluate `model` on `ids`, and summarize `experts`, whose keys are layer names, in the same pass."""
    if not experts:
        return Inspection(evaluate(model, ids), {})
    evaluation, top_selections = _find_top_selections(model, ids, experts)
    lens, summaries = LogitLens(model), {}
    for name, layer_experts in experts.items():
        contexts: dict[int, list[ExpertContext]] = {expert: [] for expert in layer_experts}
        for position, expert, gate, activation, order in top_selections[name].tolist():
            # An n-gram does not extend into the previous window.
            span_length = min(max(order, 1), position % model.config.context + 1)
            excerpt = decode_excerpt(model.tokenizer, ids, position + 1 - span_length, position + 1)
            contexts[expert].append(ExpertContext(gate, activation, excerpt))

        # A negative activation reverses an expert's output vector. The top context determines the sign.
        vectors = gather_output_vectors(model, name, list(contexts))
        vectors[[bool(entries) and entries[0].activation < 0 for entries in contexts.values()]] *= -1
        load = evaluation.routing[name].load
        load_fractions = (load[list(contexts)] / load.sum()).tolist()
        summaries[name] = [
            ExpertSummary(expert, load_fraction, tokens, contexts[expert])
            for expert, load_fraction, tokens in zip(
                contexts, load_fractions, lens.find_promoted_tokens(vectors), strict=True
            )
        ]
    return Inspection(evaluation, summaries)


def _find_top_selections(
    model: TextGenerator, ids: NDArray[Any], experts: Mapping[str, Sequence[int]]
) -> tuple[EvaluationResult, dict[str, Selections]]:
    """Keep each expert's selections with the largest gates, and among equal gates the largest activations."""
    layers, token_count = get_routed_layers(model), 0
    top_selections = {name: np.empty(0, SELECTION_DTYPE) for name in experts}

    @contextmanager
    def merge_batch(sequence_count: int) -> Iterator[None]:
        nonlocal token_count
        with record_routes(model) as routes:
            yield
        for name, layer_experts in experts.items():
            (record,) = routes[name]
            new_selections = collect_selections(record, layers[name].router, layer_experts)
            new_selections["position"] += token_count
            candidates = np.concatenate([top_selections[name], new_selections])
            keys = candidates["gate"], np.abs(candidates["activation"])
            top_selections[name] = candidates[
                find_top_per_group(candidates["expert"], keys, _CONTEXTS_PER_EXPERT)
            ]
        token_count += record.experts.shape[:-1].numel()

    return evaluate(model, ids, merge_batch), top_selections
