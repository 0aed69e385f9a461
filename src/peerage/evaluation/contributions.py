"""The experts that contribute most at each token of a prompt."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from peerage.evaluation.logit_lens import LogitLens, gather_output_vectors, get_routed_layers
from peerage.evaluation.selections import Selections, collect_selections, find_top_per_group
from peerage.evaluation.token_text import format_token
from peerage.layers import record_routes
from peerage.models.text_generation import TextGenerator

_ROWS_PER_BATCH = 4096


class Contribution(NamedTuple):
    layer_name: str
    expert: int
    gate: float
    activation: float
    order: int  # The length of the n-gram that selected the expert, or 0 for product keys.
    norm: float  # The L2 norm of the vector that the expert added to the residual stream.
    promoted_tokens: list[str]

    @property
    def source(self) -> str:
        return f"{self.layer_name}, {self.order}-gram" if self.order else self.layer_name


class TokenSummary(NamedTuple):
    token: str
    prediction: str  # The most probable next token.
    probability: float
    contributions: list[Contribution]


@torch.no_grad()
def find_top_contributions(model: TextGenerator, prompt: str, count: int) -> list[TokenSummary]:
    """Return each token of `prompt` with its `count` largest nonzero contributions, over all layers."""
    tokenizer, layers = model.tokenizer, get_routed_layers(model)
    ids = tokenizer.encode_prompt(prompt)
    if len(ids) > model.max_len:
        raise ValueError(f"--prompt has {len(ids)} tokens, but the model's context length is {model.max_len}")
    with record_routes(model) as routes:
        logits = model(torch.tensor([ids], device=model.device))[0]
    probabilities, predictions = logits.float().softmax(dim=1).max(dim=1)
    summaries = [
        TokenSummary(format_token(tokenizer, token), format_token(tokenizer, prediction), probability, [])
        for token, prediction, probability in zip(
            ids, predictions.tolist(), probabilities.tolist(), strict=True
        )
    ]

    by_layer = {name: collect_selections(routes[name][0], layer.router) for name, layer in layers.items()}
    selections = np.concatenate(list(by_layer.values()))
    layer_names = np.repeat(np.array(list(by_layer), object), list(map(len, by_layer.values())))
    norms = np.concatenate([_compute_norms(model, name, entries) for name, entries in by_layer.items()])
    top_indices = find_top_per_group(selections["position"], [norms], count)
    if not len(top_indices := top_indices[norms[top_indices] > 0]):
        return summaries

    # A negative activation reverses an expert's output vector.
    vectors = [
        gather_output_vectors(model, layer_name, [expert]) * activation
        for layer_name, (expert, activation) in zip(
            layer_names[top_indices], selections[top_indices][["expert", "activation"]].tolist(), strict=True
        )
    ]
    promoted_tokens = LogitLens(model).find_promoted_tokens(torch.cat(vectors))
    for index, tokens in zip(top_indices, promoted_tokens, strict=True):
        position, expert, gate, activation, order = selections[index].item()
        summaries[position].contributions.append(
            Contribution(layer_names[index], expert, gate, activation, order, float(norms[index]), tokens)
        )
    return summaries


def _compute_norms(model: TextGenerator, layer_name: str, selections: Selections) -> NDArray[np.float64]:
    row_norms = [
        norm
        for experts in itertools.batched(selections["expert"].tolist(), _ROWS_PER_BATCH)
        for norm in gather_output_vectors(model, layer_name, experts).norm(dim=1).tolist()
    ]
    return selections["gate"] * np.abs(selections["activation"]) * row_norms
