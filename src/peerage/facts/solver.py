"""Fitting experts that each raise the logit of one token. The problem is convex, so L-BFGS solves it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Both are relative to the weight of one labeled position.
_WEIGHT_DECAY, _BACKGROUND_WEIGHT = 0.2, 8.0
_GAIN = 10.0  # It gives the weights and the biases similar curvatures.
_HISTORY_SIZE = 10
_MIN_PROBABILITY = 1e-6
_RIDGE, _CROSSTALK_RIDGE = 1e-3, 0.02
_VOCABULARY_CHUNK_SIZE = 8192


class Samples(NamedTuple):
    """Positions at which some experts are evaluated."""

    features: Tensor  # [positions, dim], standardized.
    log_probabilities: Tensor  # [positions, experts]: those of the experts' tokens, without the experts.


class Objective(NamedTuple):
    """What the experts should predict at `samples`, and leave unchanged at `background`."""

    samples: Samples
    is_selected: Tensor  # [positions, experts]
    is_label: Tensor  # [positions, experts]. At a position without a label, the prediction is to be kept.
    weights: Tensor  # [positions]
    margins: Tensor  # [experts]: by how many nats a label is to exceed what the loss requires.
    background: Samples


def fit_experts(objective: Objective, step_count: int) -> tuple[Tensor, Tensor]:
    """Return `down` and `bias`, such that `features @ down.T + bias` are the increases of the logits.

    The loss is the cross-entropy at the labels, plus the KL divergence from the original prediction at all
    other positions. On the background, each expert is taken to act alone.
    """
    (features, log_probabilities), is_selected, is_label, weights, margins, background = objective
    scale = _GAIN * features.shape[1] ** -0.5
    log_probabilities = log_probabilities.masked_fill(~is_selected, -torch.inf)
    probabilities = log_probabilities.exp()
    log_remainder = (1 - probabilities.sum(dim=1, keepdim=True)).clamp_min(_MIN_PROBABILITY).log()
    targets = is_label.float().where(is_label.any(dim=1, keepdim=True), probabilities)
    log_probabilities = log_probabilities - margins * is_label
    background_probabilities = background.log_probabilities.exp().clamp_max(1 - _MIN_PROBABILITY)
    background_log_odds = background.log_probabilities - (-background_probabilities).log1p()
    background_weight = _BACKGROUND_WEIGHT / len(background.features)
    # The background term that is linear in the parameters has a constant gradient.
    linear_down = background_weight * background_probabilities.T @ background.features
    linear_bias = background_weight * background_probabilities.sum(dim=0)

    down, bias = (
        features.new_zeros(is_label.shape[1], features.shape[1]),
        features.new_zeros(is_label.shape[1]),
    )

    def compute_loss_and_gradients() -> Tensor:
        scaled_down = scale * down
        increases = torch.addmm(bias, features, scaled_down.T)
        logits = log_probabilities + increases
        log_denominators = logits.logsumexp(dim=1, keepdim=True).logaddexp(log_remainder)
        errors = weights[:, None] * ((logits - log_denominators).exp() - targets)
        log_odds = torch.addmm(background_log_odds, background.features, scaled_down.T).add_(bias)
        loss = (
            weights @ (log_denominators[:, 0] - (targets * increases).sum(dim=1))
            + background_weight * F.softplus(log_odds).sum()
            - (linear_down * scaled_down).sum()
            - linear_bias @ bias
            + _WEIGHT_DECAY * down.square().sum()
        )
        background_errors = log_odds.sigmoid_().mul_(background_weight)
        down_errors = errors.T @ features + background_errors.T @ background.features - linear_down
        down.grad = scale * down_errors + 2 * _WEIGHT_DECAY * down
        bias.grad = errors.sum(dim=0) + background_errors.sum(dim=0) - linear_bias
        return loss

    optimizer = torch.optim.LBFGS(
        [down, bias], max_iter=step_count, history_size=_HISTORY_SIZE, line_search_fn="strong_wolfe"
    )
    optimizer.step(compute_loss_and_gradients)
    return scale * down, bias


class OutputVectors:
    """Finds the inputs of the head that raise one token's logit by 1, and change the other logits least.

    The changes are weighted by the tokens' frequencies in `background_ids`, smoothed with the uniform ones.
    """

    def __init__(self, head_weight: Tensor, background_ids: Tensor) -> None:
        vocab_size, dim = head_weight.shape
        frequencies = (
            background_ids.bincount(minlength=vocab_size) / len(background_ids) + 1 / vocab_size
        ) / 2
        chunks = list(
            zip(
                head_weight.split(_VOCABULARY_CHUNK_SIZE),
                frequencies.split(_VOCABULARY_CHUNK_SIZE),
                strict=True,
            )
        )
        mean = torch.stack([weights @ rows.float() for rows, weights in chunks]).sum(dim=0)
        covariance = mean.new_zeros(dim, dim)
        for rows, weights in chunks:
            covariance.addmm_((centered := rows.float() - mean).T * weights, centered)
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean())
        self._head_weight, self._mean, self._precision = head_weight, mean, covariance.inverse()

    def compute(self, token_ids: Tensor) -> Tensor:
        """Return a vector for each of the distinct `token_ids`, which barely changes the others of them.

        These compete with each other, and without the constraint a similar token would rise almost as much.
        """
        embeddings = self._head_weight[token_ids].float() - self._mean
        vectors = _scale_to_unit_effect(embeddings @ self._precision, embeddings)
        effects = vectors @ embeddings.T
        # The constraints cannot all hold as their number nears the width, so they are relaxed.
        effects.diagonal().add_(_CROSSTALK_RIDGE + (2 * len(token_ids) / len(self._mean)) ** 2)
        return _scale_to_unit_effect(torch.linalg.solve(effects, vectors), embeddings)


def _scale_to_unit_effect(vectors: Tensor, embeddings: Tensor) -> Tensor:
    return vectors / (vectors * embeddings).sum(dim=1, keepdim=True).clamp_min(_MIN_PROBABILITY)
